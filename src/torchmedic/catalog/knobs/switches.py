"""The knobs that set one of torch's own switches while the model runs."""

from torchmedic.catalog.knobs import Knob
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Value


class OneDNN(Knob):
    """Whether torch may use oneDNN. Off, convs take torch's own kernels, with no shape cache.

    The switch is global in torch, so it is off for every thread while a tuned model's call runs.
    """

    name = "onednn"
    choices = ("on", "off")
    order = 90
    can_train = True
    bypass = ("off", "oneDNN")

    def propose(self, info: ModelInfo) -> list[Value]:
        return ["off"] if info.has("Conv1d", "Conv2d", "Conv3d", "LSTM") else []


class FastPath(Knob):
    """Whether torch.nn's transformer layers may take their fused inference path.

    That path has misread additive float masks, so the doctor turns it off where it is wrong.
    """

    name = "fastpath"
    choices = ("on", "off")
    order = 91
    can_train = True
    bypass = ("off", "torch's transformer fast path")

    def propose(self, info: ModelInfo) -> list[Value]:
        return ["off"] if info.has("TransformerEncoderLayer", "MultiheadAttention") else []


class Denormals(Knob):
    """Treat subnormal numbers as zero, on every thread, while the model runs.

    Many CPUs compute with subnormal numbers tens of times more slowly.
    """

    name = "denormals"
    choices = ("keep", "flush")
    order = 92
    can_train = True

    def propose(self, info: ModelInfo) -> list[Value]:
        return ["flush"]

    def suits_training(self, value: Value) -> bool:
        return True
