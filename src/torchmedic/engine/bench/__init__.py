"""The cases of `bench`."""
