"""What a model is made of."""

import hashlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def structure_hash(model: nn.Module, dtypes: bool = True) -> str:
    """Covers module names and types, and parameter shapes and dtypes, but not the weights' values.

    The hash in a recipe of format 1 leaves the dtypes out.
    """
    modules = [(name, type(module).__name__) for name, module in model.named_modules()]
    shapes = [(name, tuple(weight.shape)) for name, weight in model.named_parameters()]
    parts: tuple[Any, ...] = (modules, shapes)
    if dtypes:
        parts += ([dtype_name(weight.dtype) for weight in model.parameters()],)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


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
    """Call `eval()` on a model in training mode.

    A model that is in eval mode already may keep some modules training on purpose.
    """
    try:
        return model.eval() if getattr(model, "training", False) else model
    except NotImplementedError:  # An exported program has its mode built in.
        return model


def is_builtin(module: nn.Module) -> bool:
    """A layer of torch's own, which may use its children's weights without calling them."""
    own = type(module).__module__.startswith(("torch.nn.", "torch.ao.", "torch.jit."))
    return own and not isinstance(module, _CONTAINERS) and type(module) is not nn.Module


def positional_parameters(model: nn.Module) -> list[str]:
    try:
        parameters = inspect.signature(model.forward).parameters.values()
    except ValueError:  # TorchScript
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def ancestors(name: str) -> Iterator[str]:
    """The names of the modules that hold `name`, nearest first."""
    while name:
        name = name.rpartition(".")[0]
        yield name
