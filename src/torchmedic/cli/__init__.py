"""The command line. It imports the engine only when a command runs, so --help is instant."""
