"""oneDNN's kernels, reached through torch's private operators."""
