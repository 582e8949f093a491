"""Where time and memory go. A worker that profiles is never one that is timed."""
