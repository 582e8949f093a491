"""The rewrites of a graph, one to a file. lower.py runs them in order."""
