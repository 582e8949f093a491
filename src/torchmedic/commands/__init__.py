"""One file for each command: what it does, told in the engine's words."""
