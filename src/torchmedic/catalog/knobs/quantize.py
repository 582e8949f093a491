"""Run linear layers and dense convs in a narrower type. It needs --allow lossy.

int8 rounds weights and inputs to 8 bits, with no calibration data. int8-weights leaves inputs 14 or
16 bits, so their outliers do no harm. bfloat16 rounds both to that type. int4 is for decoding, and
gives convs int8. Norms and softmax stay in float32. A layer's `precision` overrides the knob.
"""

from torchmedic.catalog.knobs import Knob
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Value

FLOAT32 = "float32"
# What a layer may compute in, the narrowest first.
PRECISIONS = ("int4", "int8", "int8-weights", "bfloat16", FLOAT32)


class Quantize(Knob):
    name = "quantize"
    default = "off"
    choices = ("off", "int8", "int8-weights", "bfloat16", "int4")
    order = 66
    precisions = PRECISIONS

    def parse_other(self, text: str) -> Value | None:
        return "int8-weights" if text == "int8_weights" else None

    def propose(self, info: ModelInfo) -> list[Value]:
        if not info.has("Linear", "Conv1D", "Conv1d", "Conv2d"):
            return []
        # int4 has more arithmetic than int8. It gains only where reading the weights sets the pace.
        return [value for value in self.choices[1:] if value != "int4" or info.generates]

    def permission(self, value: Value, info: ModelInfo) -> str | None:
        return None if value == self.default else "lossy"

    def conflicts(self, value: Value) -> tuple[str, ...]:
        return ("runtime",)


KNOB = Quantize()
