"""One file per command, each with a function `view(run)`."""
