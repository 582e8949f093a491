"""Other runtimes behind the model's own interface. What one cannot serve exactly runs eagerly."""
