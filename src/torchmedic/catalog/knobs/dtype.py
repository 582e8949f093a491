"""The float type that the model computes in. Its inputs and outputs keep their own.

Widening helps where the CPU lacks the model's type. Narrowing loses precision, so it needs
--allow lossy and is judged against --tolerance.
"""

from torchmedic.catalog.knobs import Knob
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Value


class Dtype(Knob):
    name = "dtype"
    default = "asis"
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


KNOB = Dtype()
