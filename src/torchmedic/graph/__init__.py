"""Traces one real call into a graph, guards it, and lowers it to a program for the executor."""
