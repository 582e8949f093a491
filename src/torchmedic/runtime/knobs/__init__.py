"""The knobs that hold with or without a graph."""
