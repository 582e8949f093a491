"""The knobs of the graph. graph/options.py gives them their meaning."""

import math

from torchmedic.catalog.knobs import Knob
from torchmedic.core.units import MIB
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Knobs, Value
from torchmedic.workloads.shapes import parse_input

# What `torchmedic run` does without a recipe.
DEFAULTS: Knobs = {"graph": "on"}


class Graph(Knob):
    """Replay the model's call from a checked graph, as plain `torchmedic run` does.

    It stands for fuse=on, kernels=native, layout=channels_last and parametrizations=fold, with
    packed weights kept near the size of the model's own. Any of those knobs that is given beside it
    wins.
    """

    name = "graph"
    choices = ("off", "on")
    order = 1
    group = "layers"


class Parametrizations(Knob):
    """Compute once the weights that a parametrization would compute on every call.

    It covers weight norm, spectral norm and pruning masks. The model itself keeps them.
    """

    name = "parametrizations"
    choices = ("keep", "fold")
    order = 5
    group = "layers"


class Fuse(Knob):
    """Fold batch norms into weights, and join activations, adds, norms and attention."""

    name = "fuse"
    choices = ("off", "on")
    order = 30
    group = "layers"


class Winograd(Knob):
    """Run only the 3x3 convs on torchmedic's kernels. kernels=native includes it."""

    name = "winograd"
    choices = ("off", "on")
    order = 35
    group = "layers"


class Prepack(Knob):
    """Keep a second copy of the weights, in the order that their kernels read fastest.

    With kernels=torch, the kernels are oneDNN's. Beside graph=on it trades memory for speed: large
    3x3 convs get a copy of five times their size, and linear layers one in 16 bits where that is
    exact.
    """

    name = "prepack"
    choices = ("off", "on")
    order = 40
    group = "layers"
    promise = 7

    def propose(self, info: ModelInfo) -> list[Value]:
        return ["on"] if info.has("Conv1d", "Conv2d", "Conv3d", "Linear", "Conv1D") else []


class Layout(Knob):
    """The memory layout of activations around the convs that torch or oneDNN runs.

    channels_last keeps a pixel's channels together, which spares oneDNN a reorder around each conv.
    blocked runs on oneDNN's own opaque tensors.
    """

    name = "layout"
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


class Tile(Knob):
    """Compute chains of convs, norms, activations and pools in strips of this many input rows.

    The maps within a chain then exist only a strip at a time. That bounds peak memory, keeps them
    in the CPU's cache, and turns many shapes into a few. Strips overlap by exactly the rows they
    need.
    """

    name = "tile"
    choices = ("off",)
    forms = ("a row count",)
    counts = range(1, 2**31)
    order = 60
    promise = 6
    group = "layers"

    def propose(self, info: ModelInfo) -> list[Value]:
        """Strips that would fit the second and the third level of cache."""
        dims = parse_input(info.inputs[0]).dims if info.inputs else ()
        if len(dims) < 3 or not info.largest_input or not info.has("Conv1d", "Conv2d", "Conv3d"):
            return []
        row_bytes = info.largest_input / (info.typical_rows or dims[2][1])
        rows = [2 ** round(math.log2(size / row_bytes)) for size in (8 * MIB, MIB)]
        return [n for n in rows if 8 <= n <= dims[2][1] / 3 and dims[2][1] * row_bytes > 8 * MIB]


class Kernels(Knob):
    """Run the graph's convs and matrix products on torchmedic's own kernels.

    They build nothing per input shape, so memory does not grow when shapes vary.
    """

    name = "kernels"
    choices = ("torch", "native")
    order = 65
    group = "layers"
