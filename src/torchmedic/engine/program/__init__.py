"""A user's command as the target: run it once, read its recording, and account for its time."""
