"""What runs inside the user's own program: recording its models, and rewriting them under `run`."""
