"""Finds activations and norms that a model has written out, and gives each its one operator."""

import math
from typing import Any

from torchmedic.graph.constants import is_constant
from torchmedic.graph.decompose.arithmetic import SIGMOID, SILU, TANH
from torchmedic.graph.ir import KEEP, Graph, Node
from torchmedic.graph.patterns import match
from torchmedic.kernels.native.executor import FLOATS, REDUCTIONS
from torchmedic.kernels.operation import Activation

_CUBE = ("mul", ("mul", "x", "x"), "x")
_TANH_ARGUMENT = ("mul", math.sqrt(2 / math.pi), ("add", "x", ("mul", 0.044715, _CUBE)))
_ACTIVATIONS = {
    # As GPT-2 and Flan-T5 write it.
    ("mul", ("mul", 0.5, "x"), ("add", 1.0, (TANH, _TANH_ARGUMENT))): Activation(
        "gelu", (), "tanh"
    ),
    ("mul", "x", (SIGMOID, "x")): SILU,
}
_MEAN_SQUARE = ("reduce", REDUCTIONS.index("mean"), ("mul", "x", "x"), "dims", True)
_RMS_NORM = ("mul", "x", ("div", 1.0, ("sqrt", ("add", _MEAN_SQUARE, "epsilon"))))
_WITH_GAIN = ("mul", ("norm", "x", None, None, "epsilon", "centred"), "gain")


def join_formulas(graph: Graph) -> None:
    def join(node: Node) -> Any:
        if node.op != "mul" or node.meta.dtype not in FLOATS:
            return KEEP
        for pattern, activation in _ACTIVATIONS.items():
            if found := match(graph, pattern, node):
                return graph.add("copy", found["x"], activation=activation)
        found = match(graph, _RMS_NORM, node)
        is_norm = (
            found and found["dims"] == 2 ** (node.meta.rank - 1) and type(found["epsilon"]) is float
        )
        if found and is_norm and found["x"].meta.dtype in FLOATS:
            return graph.add("norm", found["x"], None, None, found["epsilon"], False)
        found = match(graph, _WITH_GAIN, node)
        if (
            found
            and is_constant(found["gain"])
            and found["gain"].meta.shape == found["x"].meta.shape[-1:]
        ):
            return graph.add(
                "norm", found["x"], found["gain"], None, found["epsilon"], found["centred"]
            )
        return KEEP

    graph.rewrite(join)
