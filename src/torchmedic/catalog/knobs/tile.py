"""Compute chains of convs, norms, activations and pools in strips of this many input rows.

The maps within a chain then exist only a strip at a time. That bounds peak memory, keeps them in
the CPU's cache, and turns many shapes into a few. Strips overlap by exactly the rows they need.
"""

import math

from torchmedic.catalog.knobs import Knob, count
from torchmedic.core.units import MIB
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Value
from torchmedic.workloads.shapes import parse_input


class Tile(Knob):
    name = "tile"
    default = "off"
    choices = ("off",)
    forms = ("a row count",)
    order = 60
    promise = 6
    group = "layers"

    def parse_other(self, text: str) -> Value | None:
        return count(text)

    def propose(self, info: ModelInfo) -> list[Value]:
        """Strips that would fit the second and the third level of cache."""
        dims = parse_input(info.inputs[0]).dims if info.inputs else ()
        if len(dims) < 3 or not info.largest_input or not info.has("Conv1d", "Conv2d", "Conv3d"):
            return []
        row_bytes = info.largest_input / (info.typical_rows or dims[2][1])
        rows = [2 ** round(math.log2(size / row_bytes)) for size in (8 * MIB, MIB)]
        return [n for n in rows if 8 <= n <= dims[2][1] / 3 and dims[2][1] * row_bytes > 8 * MIB]


KNOB = Tile()
