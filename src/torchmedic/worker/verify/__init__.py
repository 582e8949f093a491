"""Reference outputs, and comparisons with them."""
