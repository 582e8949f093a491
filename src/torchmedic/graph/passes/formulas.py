"""Gives one operator to each activation, norm and rotary embedding that a model writes out."""

import math
from typing import Any

from torchmedic.graph.constants import is_constant
from torchmedic.graph.decompose.arithmetic import SIGMOID, SILU, TANH
from torchmedic.graph.decompose.builder import is_tensor, traced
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
_SECOND_HALF = ("slice", "x", "dim", "half", None, 1)
_FIRST_HALF = ("slice", "x", "dim", None, "half", 1)
_TURNED = ("cat", "type", "dim", ("mul", _SECOND_HALF, -1), _FIRST_HALF)
_ROTARY = ("add", ("mul", "x", "cos"), ("mul", _TURNED, "sin"))


def _is_rotation(found: dict[str, Any], result: Node) -> bool:
    x, cos, sin = (found[name] for name in ("x", "cos", "sin"))
    shape = result.meta.shape
    return (
        all(is_tensor(each) and each.meta.dtype in FLOATS for each in (x, cos, sin, result))
        and x.meta.shape == shape
        and cos.meta.shape[-1:] == sin.meta.shape[-1:] == (2 * traced(found["half"]),) == shape[-1:]
        and found["dim"] == len(shape) - 1
    )


def join_formulas(graph: Graph) -> None:
    def join(node: Node) -> Any:
        if (found := match(graph, _ROTARY, node)) and _is_rotation(found, node):
            return graph.add("rotate", *(found[name] for name in ("x", "cos", "sin", "half")))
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
