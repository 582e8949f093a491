"""Compute once the weights that a parametrization would compute on every call.

It covers weight norm, spectral norm and pruning masks. The model itself keeps them.
"""

from torchmedic.catalog.knobs import Knob


class Parametrizations(Knob):
    name = "parametrizations"
    default = "keep"
    choices = ("keep", "fold")
    order = 5
    group = "layers"


KNOB = Parametrizations()
