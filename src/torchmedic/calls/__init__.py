"""A call of a model: its trees of tensors, their layout, and the one comparison of outputs."""
