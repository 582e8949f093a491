"""The memory layout of activations and conv weights.

channels_last keeps a pixel's channels together, which spares oneDNN a reorder around each conv.
blocked runs on oneDNN's own opaque tensors, converting back before any operator that lacks them.
"""

from torchmedic.catalog.knobs import Knob
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Value


class Layout(Knob):
    name = "layout"
    default = "contiguous"
    choices = ("contiguous", "channels_last", "blocked")
    order = 50
    group = "layers"
    can_train = True

    def propose(self, info: ModelInfo) -> list[Value]:
        values: list[Value] = ["channels_last"] if info.has("Conv1d", "Conv2d", "Conv3d") else []
        return [*values, "blocked"] if info.has("Conv2d") else values

    def suits_training(self, value: Value) -> bool:
        return value == "channels_last"

    def conflicts(self, value: Value) -> tuple[str, ...]:
        # Blocked tensors have convs of their own.
        return ("prepack", "winograd", "kernels") if value == "blocked" else ()


KNOB = Layout()
