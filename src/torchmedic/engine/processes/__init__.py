"""Launches, calls and supervises worker processes."""
