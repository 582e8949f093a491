"""Patterns in what ran. Each file follows one call from operator to operator, for one cause."""
