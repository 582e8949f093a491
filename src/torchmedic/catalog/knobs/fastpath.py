"""Whether torch.nn's transformer layers may take their fused inference path.

That path has misread additive float masks, so the doctor turns it off where it is wrong.
"""

from torchmedic.catalog.knobs import Knob
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Value


class FastPath(Knob):
    name = "fastpath"
    default = "on"
    choices = ("on", "off")
    order = 91
    can_train = True
    bypass = ("off", "torch's transformer fast path")

    def propose(self, info: ModelInfo) -> list[Value]:
        return ["off"] if info.has("TransformerEncoderLayer", "MultiheadAttention") else []


KNOB = FastPath()
