"""The knobs for the types and formats that a model computes in."""

from torchmedic.catalog.knobs import Knob
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Value

FLOAT32 = "float32"
# What a layer may compute in, the narrowest first.
PRECISIONS = ("int4", "int8", "int8-weights", "bfloat16", FLOAT32)


class Dtype(Knob):
    """The float type that the model computes in. Its inputs and outputs keep their own.

    Widening helps where the CPU lacks the model's type. Narrowing loses precision, so it needs
    --allow lossy and is judged against --tolerance.
    """

    name = "dtype"
    choices = ("asis", "float32", "bfloat16", "float16")
    order = 10
    group = "storage"
    can_train = True

    def propose(self, info: ModelInfo) -> list[Value]:
        return [dtype for dtype in ("float32", *info.narrow_dtypes) if dtype != info.dtype]

    def permission(self, value: Value, info: ModelInfo) -> str | None:
        widens = value == "float32" and info.dtype != "float64"
        return None if widens or value in (self.default, info.dtype) else "lossy"

    def conflicts(self, value: Value) -> tuple[str, ...]:
        return () if value == "float32" else ("quantize",)


class Weights(Knob):
    """The format of sparse and pruned weights.

    dense turns sparse tensors into ordinary ones. csr stores them, and Linear layers that are at
    least half zeros, as CSR. The rule sparse-format proposes whichever suits the density.
    """

    name = "weights"
    choices = ("asis", "dense", "csr")
    order = 15
    group = "storage"


class Quantize(Knob):
    """Run linear layers and dense convs in a narrower type. It needs --allow lossy.

    int8 rounds weights and inputs to 8 bits, with no calibration data. int8-weights leaves inputs
    14 or 16 bits, so their outliers do no harm. bfloat16 rounds both to that type. int4 is for
    decoding, and gives convs int8. Norms and softmax stay in float32. A layer's `precision`
    overrides the knob.
    """

    name = "quantize"
    choices = ("off", "int8", "int8-weights", "bfloat16", "int4")
    order = 66
    allow = "lossy"
    precisions = PRECISIONS

    def propose(self, info: ModelInfo) -> list[Value]:
        if not info.has("Linear", "Conv1D", "Conv1d", "Conv2d"):
            return []
        # int4 has more arithmetic than int8. It gains only where reading the weights sets the pace.
        return [value for value in self.choices[1:] if value != "int4" or info.generates]

    def conflicts(self, value: Value) -> tuple[str, ...]:
        return ("runtime",)
