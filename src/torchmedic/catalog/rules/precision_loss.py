"""The model's own precision is far from float64 on your input, with no kernel at fault.

Subtracting large, nearly equal numbers leaves little but their rounding errors. `torch.cdist` on
points far from the origin does that, and so does a variance computed as E[x²] - E[x]². No knob
causes or cures it.

Evidence: on one of your own requests, the plain path is off from float64 by more than 1e-3 of the
output's scale, and so is the named module alone. For this, float64 follows float32 at each sort,
threshold and argmax, so ties that reorder or select differently are no finding.

Fix: centre or rescale that module's input, use a formula that does not cancel (for `cdist`,
`compute_mode="donot_use_mm_for_euclid_dist"`), or compute that part in float64.
"""
