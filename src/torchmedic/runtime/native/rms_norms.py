"""Finds `x * rsqrt(x.pow(2).mean(-1, keepdim=True) + epsilon)` in a graph.

Each family of language models has its own class for this norm, so it is known by its operators.
On the single row of a decoding step, those five take far longer to call than to compute.
"""

import inspect
import operator
from typing import Any

import torch
from torch import fx, nn

from torchmedic.kernels.native.rms_norm import RmsNorm
from torchmedic.runtime.entry import Run
from torchmedic.runtime.tracing.graph import Trace, subgraph

_POWERS = ("pow", torch.pow, operator.pow)
_MEANS = ("mean", torch.mean)
_ROOTS = ("rsqrt", torch.rsqrt)


class NativeRmsNorm(nn.Module):
    def __init__(self, epsilon: float, as_written: Run) -> None:
        super().__init__()
        self.kernel, self.as_written = RmsNorm(epsilon), as_written
        self.training = False

    def forward(self, x: Any) -> Any:
        output = self.kernel.run(x)
        return self.as_written(x) if output is None else output


def may_be_rms_norm(module: nn.Module) -> bool:
    """Whether it is worth tracing this module, although it has no layers in it."""
    methods = filter(inspect.isfunction, vars(type(module)).values())
    return any("rsqrt" in method.__code__.co_names for method in methods)


def replace_rms_norms(trace: Trace) -> int:
    count = 0
    for start in list(trace.graph.nodes):
        if found := _norm_from(start):
            nodes, x, epsilon = found
            as_written = trace.compile(subgraph(nodes, [x]))
            trace.replace(nodes, NativeRmsNorm(epsilon, as_written), [x])
            count += 1
    return count


def _norm_from(square: fx.Node) -> tuple[list[fx.Node], fx.Node, float] | None:
    """The five nodes, which must follow each other, with their input and their epsilon."""
    if square.target not in _POWERS or square.op == "call_module" or square.kwargs:
        return None
    x, *exponent = square.args
    if not isinstance(x, fx.Node) or exponent != [2]:
        return None
    nodes = [square]
    for _ in range(4):
        if list(nodes[-1].users) != [nodes[-1].next] or nodes[-1].next.op == "call_module":
            return None
        nodes.append(nodes[-1].next)
    _, mean, add, root, product = nodes

    settings = dict(zip(("input", "dim", "keepdim"), mean.args, strict=False)) | mean.kwargs
    if mean.target not in _MEANS or settings != {"input": square, "dim": -1, "keepdim": True}:
        return None
    if add.target is not operator.add or type(epsilon := add.args[1]) is not float:
        return None
    if root.target not in _ROOTS or root.kwargs:
        return None
    if product.target is not operator.mul or product.args not in ((x, root), (root, x)):
        return None
    return nodes, x, epsilon
