"""One view of a run, and the renderers of that view."""
