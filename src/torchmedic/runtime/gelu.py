"""Finds GELU's tanh formula after a layer, where it is written out as in GPT-2 and Flan-T5.

Its eight operators become torch's one, which a kernel can then take in.
"""

import math
from typing import Any

import torch.nn.functional as F
from torch import fx

from torchmedic.runtime.layers import LAYERS
from torchmedic.runtime.tracing.graph import Trace, function_name

_X = "x"
# Each tuple is an operator's name and its arguments.
_CUBIC = ("add", _X, ("mul", 0.044715, ("pow", _X, 3)))
_TANH = ("tanh", ("mul", math.sqrt(2 / math.pi), _CUBIC))
_FORMULA = ("mul", ("mul", 0.5, _X), ("add", 1, _TANH))


def join_gelus(trace: Trace) -> None:
    for last in list(trace.graph.nodes):
        inputs: list[Any] = []
        nodes: list[fx.Node] = []
        if not _matches(_FORMULA, last, inputs, nodes) or len(set(inputs)) != 1:
            continue
        if not isinstance(trace.target(inputs[0]), LAYERS):
            continue  # The formula also takes integers, and F.gelu does not.
        # Nothing else may use a part of it, or come between its steps and write to the input.
        if any(len(node.users) != 1 or node.next not in nodes for node in nodes[:-1]):
            continue
        with trace.graph.inserting_after(last):
            gelu = trace.graph.call_function(F.gelu, (inputs[0],), {"approximate": "tanh"})
        last.replace_all_uses_with(gelu)
        for node in reversed(nodes):
            trace.graph.erase_node(node)


def _matches(pattern: Any, value: Any, inputs: list[Any], nodes: list[fx.Node]) -> bool:
    """Adds what stands for x to `inputs`, and each operator to `nodes` after its arguments."""
    if pattern is _X:
        inputs.append(value)
        return isinstance(value, fx.Node)
    if not isinstance(pattern, tuple):
        return type(value) in (int, float) and value == pattern
    name, *arguments = pattern
    if not isinstance(value, fx.Node) or function_name(value) != name or value.kwargs:
        return False
    if len(value.args) != len(arguments):
        return False
    pairs = zip(arguments, value.args, strict=True)
    found = all(_matches(inner, argument, inputs, nodes) for inner, argument in pairs)
    nodes.append(value)
    return found
