"""The typed run, the worker protocol and the recording. Nothing here imports torch."""
