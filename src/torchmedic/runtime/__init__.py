"""What `apply` does to a model. Workers run the same code, so what was measured is what ships."""
