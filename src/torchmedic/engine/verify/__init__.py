"""Accuracy checks, reproductions and sweeps."""
