"""Run linear layers and float32 convs, max pooling and attention on torchmedic's own kernels.

They build nothing per input shape, so memory does not grow when shapes vary. The doctor times each
layer on them, on oneDNN's and on torch's, and keeps the fastest. Winograd's kernels for 3x3 convs
take up to four times the memory for weights, and spread a NaN or an infinity over a 4x4 tile.
"""

from torchmedic.catalog.knobs import Knob
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Value


class Kernels(Knob):
    name = "kernels"
    default = "torch"
    choices = ("torch", "native")
    # After `tile`, which takes apart the layers that this would chain.
    order = 65
    group = "layers"
    per_layer = True

    def propose(self, info: ModelInfo) -> list[Value]:
        return ["native"] if info.has("Conv1d", "Conv2d", "Linear", "Conv1D") else []


KNOB = Kernels()
