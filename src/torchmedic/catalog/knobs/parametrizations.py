"""Compute once the weights that a parametrization would compute on every call.

It covers weight norm, spectral norm, pruning masks, and any other parametrization that can be shown
to give the same weight each time. The layer is then a plain one, so the other knobs reach it too.
"""

from torchmedic.catalog.knobs import Knob
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Value


class Parametrizations(Knob):
    name = "parametrizations"
    default = "keep"
    choices = ("keep", "fold")
    order = 5
    group = "layers"

    def propose(self, info: ModelInfo) -> list[Value]:
        return ["fold"] if info.parametrized else []


KNOB = Parametrizations()
