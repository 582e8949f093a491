"""Reorder conv and linear weights once for oneDNN, and not on every call.

Each weight is packed for the shape that its layer sees. Linear layers also move from the BLAS
library to oneDNN, which is faster on some CPUs.
"""

from torchmedic.catalog.knobs import Knob
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Value


class Prepack(Knob):
    name = "prepack"
    default = "off"
    choices = ("off", "on")
    order = 40
    group = "layers"
    per_layer = True

    def propose(self, info: ModelInfo) -> list[Value]:
        return ["on"] if info.has("Conv1d", "Conv2d", "Conv3d", "Linear", "Conv1D") else []


KNOB = Prepack()
