"""Fold batch norm into the weights; run the activation and the residual add in the kernel.

It needs a trace, so it applies to the largest parts of the model that can be traced.
"""

from torchmedic.catalog.knobs import Knob
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Value


class Fuse(Knob):
    name = "fuse"
    default = "off"
    choices = ("off", "on")
    order = 30
    group = "layers"

    def propose(self, info: ModelInfo) -> list[Value]:
        return ["on"] if info.has("Conv1d", "Conv2d", "Conv3d", "Linear", "Conv1D") else []


KNOB = Fuse()
