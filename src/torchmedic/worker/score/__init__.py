"""Scores a lossy variant by the user's metric."""
