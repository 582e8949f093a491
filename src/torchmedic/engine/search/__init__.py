"""The doctor's search: its space, its budget and its ablation."""
