"""Records, errors, file formats and statistics. Nothing here imports torch."""
