"""Keep a second copy of the weights, in the order that their kernels read fastest.

With kernels=torch, the kernels are oneDNN's. Beside graph=on it trades memory for speed: large
3x3 convs get a copy of five times their size, and linear layers one in 16 bits where that is exact.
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
    promise = 7

    def propose(self, info: ModelInfo) -> list[Value]:
        return ["on"] if info.has("Conv1d", "Conv2d", "Conv3d", "Linear", "Conv1D") else []


KNOB = Prepack()
