"""Sparse matrices and weights."""
