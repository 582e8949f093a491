"""What runs inside a worker process.

The engine names an operation as `module.function` of this package. The function takes the
worker's `State` and keyword arguments, and returns JSON data.
"""
