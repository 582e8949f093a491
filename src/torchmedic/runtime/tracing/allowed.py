"""What traced code may call, besides Python functions that are traced in turn."""

import math
import operator
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchmedic.runtime.structure import TransposedLinear

_OPERATOR_MODULES = (
    "torch.nn.functional",
    "torch.functional",
    "torch._C._nn",
    "torch._jit_internal",
)
# Their results depend on their arguments alone. They run now or, given a symbol, in the graph.
_ARITHMETIC = (len, int, float, abs, min, max, round, operator.index)
# These only arrange their arguments, and touch them through methods that a stand-in sees.
_ARRANGING = (
    *(range, enumerate, zip, iter, next, reversed, slice, tuple, list, dict),
    *(sum, all, any, bool, str),
)
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
TENSOR_PROPERTIES = ("shape", "ndim", "dtype", "device", "T", "mT")


def is_operator(function: Any) -> bool:
    """One of torch's public functions on tensors, whose result has no None in it."""
    if type(function) not in (FunctionType, BuiltinFunctionType):
        return False
    name = function.__name__
    if name.startswith("_") or function is F.multi_head_attention_forward:
        return False
    if function.__module__ == "torch._jit_internal":  # How F.max_pool2d and its kin are made.
        return getattr(F, name, None) is function
    builtin = getattr(torch._C._VariableFunctions, name, None) is function
    return builtin or function.__module__ in _OPERATOR_MODULES


def is_tensor_method(name: str) -> bool:
    return not name.startswith("_") and callable(getattr(Tensor, name, None))


def is_arithmetic(function: Any) -> bool:
    from_math = type(function) is BuiltinFunctionType and function.__self__ is math
    return from_math or any(function is known for known in _ARITHMETIC)


def is_arranging(function: Any) -> bool:
    return any(function is known for known in _ARRANGING)


def is_torch_layer(module: nn.Module, forward: Any) -> bool:
    """One of torch.nn's own layers that runs no other module and returns one tensor.

    transformers' `Conv1D` counts as one too, so that it stays whole and can go on a kernel.
    """
    if isinstance(module, TransposedLinear):
        return getattr(forward, "__module__", None) == type(module).__module__
    own = type(module).__module__.startswith("torch.nn.modules.")
    own = own and str(getattr(forward, "__module__", "")).startswith("torch.nn.modules.")
    several = isinstance(module, nn.RNNBase | nn.LSTMCell) or vars(module).get("return_indices")
    return own and not several and not module._modules and type(module) is not nn.Sequential


def does_nothing(module: nn.Module) -> bool:
    return type(module) is nn.Identity or (type(module) in _DROPOUTS and not module.training)


def only_logs_usage(function: Any) -> bool:
    """torchvision's note, once a process, that an operator such as stochastic depth was used."""
    name = getattr(function, "__module__", None), getattr(function, "__name__", None)
    return name == ("torchvision.utils", "_log_api_usage_once")
