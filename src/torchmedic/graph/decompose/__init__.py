"""Expresses torch's functions by the executor's operators. The rest stay calls of torch."""
