"""A model's identity, and copies of it that share its weights."""

import copy
import hashlib
from typing import Any

import torch
from torch import Tensor, nn


def structure_hash(model: nn.Module) -> str:
    """Covers module names, module types and parameter shapes; not the weights' values."""
    modules = [(name, type(module).__name__) for name, module in model.named_modules()]
    shapes = [(name, tuple(weight.shape)) for name, weight in model.named_parameters()]
    return hashlib.sha256(repr((modules, shapes)).encode()).hexdigest()[:16]


def float_dtype(model: nn.Module) -> torch.dtype | None:
    """The float type that holds most of the model's weights, or else of its buffers."""
    sizes: dict[torch.dtype, int] = {}
    for tensor in list(model.parameters()) or model.buffers():
        if tensor.is_floating_point():
            sizes[tensor.dtype] = sizes.get(tensor.dtype, 0) + tensor.numel()
    return max(sizes, key=lambda dtype: sizes[dtype], default=None)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def set_eval(model: nn.Module) -> nn.Module:
    try:
        return model.eval()
    except NotImplementedError:  # An exported program has its mode built in.
        return model


def clone(model: nn.Module) -> nn.Module:
    """A copy that can be rewritten, cast and run without any effect on `model`.

    Its parameters are new, frozen objects on the same storage. Buffers are copied, since a
    forward pass may write to them.
    """
    memo: dict[int, Any] = {id(p): nn.Parameter(p.detach(), False) for p in model.parameters()}
    memo |= {id(buffer): buffer.detach().clone() for buffer in model.buffers()}
    attributes = [
        value
        for module in model.modules()
        for name, value in vars(module).items()
        if name not in ("_modules", "_parameters", "_buffers")
    ]
    # deepcopy refuses tensors that are part of a graph, as weight_norm leaves them.
    memo = {id(value): value.detach() for value in attributes if isinstance(value, Tensor)} | memo
    try:
        return copy.deepcopy(model, dict(memo))
    except (TypeError, RuntimeError):
        modules = {id(module): module for module in model.modules()}
        for value in attributes:
            try:
                copy.deepcopy(value, memo | modules)
            except (TypeError, RuntimeError):  # A lock or an open file: both models share it.
                memo[id(value)] = value
        return copy.deepcopy(model, memo)
