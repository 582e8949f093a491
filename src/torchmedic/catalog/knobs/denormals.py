"""Treat subnormal numbers as zero, on every thread, while the model runs.

Many CPUs compute with subnormal numbers tens of times more slowly.
"""

from torchmedic.catalog.knobs import Knob
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Value


class Denormals(Knob):
    name = "denormals"
    default = "keep"
    choices = ("keep", "flush")
    order = 92
    can_train = True

    def propose(self, info: ModelInfo) -> list[Value]:
        return ["flush"]

    def suits_training(self, value: Value) -> bool:
        return True


KNOB = Denormals()
