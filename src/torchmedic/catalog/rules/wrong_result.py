"""A layer gives a wrong answer, under a knob or as the model is.

Kernels differ by layout, float type and CPU, and some have faults that only certain shapes or
values bring out, such as a nearly blank image.

Evidence: the output against your own model's, and then the layer alone against the same layer in
float64. A float32 result is wrong beyond 1e-4 of the output's scale and 16 times the error of the
plain path. The verdict comes from the check of each layer by itself, because a deep model can
amplify harmless rounding until its output looks wrong.

Fix: the doctor leaves that layer alone or drops the knob, so the fault never enters a recipe.
Where the model is wrong as it is, the recipe turns off the path at fault if that cures it.
`torchmedic check` tries more layouts and backends, and gradients.
"""
