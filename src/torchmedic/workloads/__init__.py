"""What a model is given: shapes, logs of shapes, and samples. Nothing here imports torch."""
