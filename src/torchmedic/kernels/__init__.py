"""The kernels that can compute a conv or linear layer: torch's, oneDNN's and our own."""
