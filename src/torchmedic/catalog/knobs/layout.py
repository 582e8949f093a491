"""The memory layout of activations around the convs that torch or oneDNN runs.

channels_last keeps a pixel's channels together, which spares oneDNN a reorder around each conv.
blocked runs on oneDNN's own opaque tensors.
"""

from torchmedic.catalog.knobs import Knob
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Value


class Layout(Knob):
    name = "layout"
    default = "contiguous"
    choices = ("contiguous", "channels_last", "blocked")
    order = 50
    promise = 7
    group = "layers"
    can_train = True

    def propose(self, info: ModelInfo) -> list[Value]:
        """In inference, the graph has it already."""
        return ["channels_last"] if info.train and info.has("Conv1d", "Conv2d", "Conv3d") else []

    def suits_training(self, value: Value) -> bool:
        return value == "channels_last"


KNOB = Layout()
