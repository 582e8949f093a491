"""Keeps NaN from being lost in kernels that turn it into a number, as oneDNN's ReLU does.

Testing each kernel's input would cost a pass over every activation. So a graph's inputs are tested
once, and a kernel tests its own input only if some operator on the way could have made a NaN.
"""

import math

import torch
from torch import Tensor, fx, nn

from torchmedic.runtime import activations, placeholder
from torchmedic.runtime.tracing.graph import Trace, function_name, writes_in_place

# Layers, functions and methods that give finite values for finite inputs and weights.
_FINITE_LAYERS = (
    *("Conv", "Linear", "BatchNorm", "LayerNorm", "GroupNorm", "MaxPool", "AvgPool", "Adaptive"),
    *("Flatten", "Upsample", "PixelShuffle", "ZeroPad", "ReflectionPad", "FusedGroup"),
)
_FINITE_FUNCTIONS = {
    *("add", "iadd", "sub", "mul", "imul", "mean", "cat", "pad", "interpolate", "batch_norm"),
    *("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "layer_norm", "require_rank"),
    *("view", "reshape", "flatten", "permute", "transpose", "contiguous", "chunk", "split"),
    *("getitem", "getattr", "size", "floordiv", "unpack", "to_blocked", "to_dense"),
}


def is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point():
        return True
    tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return math.isfinite(tensor.sum(dtype=torch.float32 if tensor.itemsize < 4 else None))


def has_finite_weights(module: nn.Module) -> bool:
    """Only such a layer may start a fused group, so that no group makes a NaN of its own."""
    return all(is_finite(placeholder.values(weight)) for weight in module.parameters())


def finite_nodes(trace: Trace) -> set[fx.Node]:
    """The nodes that are finite whenever the graph's inputs are."""
    finite: set[fx.Node] = set()
    for node in trace.graph.nodes:
        if finite.issuperset(node.all_input_nodes) and _stays_finite(trace, node):
            finite.add(node)
        elif writes_in_place(node, None) and not finite.isdisjoint(node.all_input_nodes):
            # It may spoil an earlier value, and any view of that.
            return set()
    return finite


def _stays_finite(trace: Trace, node: fx.Node) -> bool:
    if node.op in ("placeholder", "output"):
        return True
    if node.op == "get_attr":
        return _are_finite(trace, [trace.objects[str(node.target)]])
    constants = [*node.args, *node.kwargs.values()]
    if any(type(value) is float and not math.isfinite(value) for value in constants):
        return False
    target = trace.target(node)
    if activations.recognise(node, target):
        return True
    if isinstance(target, nn.Module):
        known = type(target).__name__.startswith(_FINITE_LAYERS)
        return known and _are_finite(trace, [*target.parameters(), *target.buffers()])
    return function_name(node) in _FINITE_FUNCTIONS


def _are_finite(trace: Trace, weights: list[Tensor]) -> bool:
    for weight in weights:
        trace.guards.values_of(weight)
    return all(is_finite(placeholder.values(weight)) for weight in weights)
