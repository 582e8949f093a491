"""The graphs of one module: making them, checking them, and serving calls from them."""
