"""The activations that a kernel can apply to its own output."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from torchmedic.kernels.operation import Activation

# oneDNN's name for each, with torch's modules, functions and methods.
_FORMS: dict[str, tuple[Any, ...]] = {
    "relu": (nn.ReLU, F.relu, torch.relu, torch.relu_, "relu", "relu_"),
    "hardtanh": (nn.Hardtanh, nn.ReLU6, F.relu6),
    "leaky_relu": (nn.LeakyReLU,),
    "swish": (nn.SiLU, F.silu),
    "gelu": (nn.GELU, F.gelu),
    "hardswish": (nn.Hardswish, F.hardswish),
    "hardsigmoid": (nn.Hardsigmoid, F.hardsigmoid),
    "sigmoid": (nn.Sigmoid, torch.sigmoid, "sigmoid"),
    "tanh": (nn.Tanh, torch.tanh, "tanh"),
}


def recognise(node: fx.Node, target: Any) -> Activation | None:
    """The activation that `node`, which calls `target`, applies to its first argument."""
    form = type(target) if node.op == "call_module" else target
    name = next((name for name, forms in _FORMS.items() if form in forms), None)
    settings = {"approximate", "inplace"}
    if name is None or len(node.args) != 1 or node.kwargs.keys() - settings:
        return None
    if len(node.all_input_nodes) != 1:
        return None
    if name == "hardtanh":
        limits = getattr(target, "min_val", 0), getattr(target, "max_val", 6)
        return Activation(name, tuple(map(float, limits)))
    if name == "leaky_relu":
        return Activation(name, (float(target.negative_slope),))
    if name == "gelu":
        algorithm = node.kwargs.get("approximate", getattr(target, "approximate", "none"))
        return Activation(name, algorithm=str(algorithm))
    return Activation(name)
