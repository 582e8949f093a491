"""Whether torch may use oneDNN. Off, convs take torch's own kernels, which keep no shape cache.

The switch is global in torch, so it is off for every thread while a tuned model's call runs.
"""

from torchmedic.catalog.knobs import Knob
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Value


class OneDNN(Knob):
    name = "onednn"
    default = "on"
    choices = ("on", "off")
    order = 90
    can_train = True
    bypass = ("off", "oneDNN")

    def propose(self, info: ModelInfo) -> list[Value]:
        return ["off"] if info.has("Conv1d", "Conv2d", "Conv3d", "LSTM") else []


KNOB = OneDNN()
