"""A Python that never imports torch."""

print("done")
