"""The interleaved benchmark, for single workers and for groups of them."""
