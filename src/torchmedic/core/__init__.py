"""Errors, files, units and the machine. Nothing here imports torch."""
