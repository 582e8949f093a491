"""Serves a model's calls from graphs. Workers run the same code, to measure what ships."""
