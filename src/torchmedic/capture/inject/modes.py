"""Which modules compute something else in training mode."""

import functools
import inspect
from types import CodeType, FunctionType

import torch
from torch import nn


def mode_readers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if _depends_on_mode(module)]


def _depends_on_mode(module: nn.Module) -> bool:
    kind: type = type(module)
    return isinstance(module, torch.jit.ScriptModule) or _reads_mode(kind)


def is_training(model: nn.Module) -> bool:
    """Whether the model is in training mode, and has a part to which that matters."""
    return bool(getattr(model, "training", False)) and any(
        getattr(module, "training", False) for module in mode_readers(model)
    )


@functools.lru_cache(maxsize=1024)
def _reads_mode(kind: type) -> bool:
    members = [inspect.getattr_static(kind, name, None) for name in dir(kind)]
    functions = [inspect.unwrap(member) for member in members if callable(member)]
    return any(
        _names_training(function.__code__)
        for function in functions
        if isinstance(function, FunctionType) and function.__module__ != nn.Module.__module__
    )


def _names_training(code: CodeType) -> bool:
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return "training" in (*code.co_names, *code.co_consts) or any(map(_names_training, inner))
