"""The arguments of a call: their shapes, and what of them may be replayed."""

import functools
import math
from itertools import islice
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np
from torch import Tensor

from torchmedic.calls.trees import leaves
from torchmedic.capture.record.sources import is_users
from torchmedic.core.callbacks import without_callbacks

# This runs for every call, so it looks only at the start of a long list.
_MOST_LEAVES, _MOST_SHAPES = 1024, 8


def measure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[str], int]:
    """The shapes, and the number of elements or characters."""
    shapes, elements, texts = [], 0, 0
    for _, leaf in islice(leaves((*args, *without_callbacks(kwargs).values())), _MOST_LEAVES):
        if isinstance(leaf, str):
            texts += 1
            elements += len(leaf)
        elif isinstance(leaf, np.ndarray) or (isinstance(leaf, Tensor) and not leaf.is_nested):
            shapes.append("x".join(map(str, leaf.shape)))
            elements += math.prod(leaf.shape)
    return shapes[:_MOST_SHAPES] + ([f"text x{texts}"] if texts else []), elements


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    """Stands in for a callback."""


def _is_callback(value: Any) -> bool:
    """Through the program's own function, or a method such as `queue.put`, a call reports back."""
    if isinstance(value, functools.partial):
        return _is_callback(value.func)
    if isinstance(value, FunctionType):
        return is_users(value.__code__.co_filename)
    if isinstance(value, BuiltinFunctionType):
        return value is print or type(value.__self__).__name__ not in ("module", "NoneType")
    return isinstance(value, MethodType)


def has_callbacks(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    kept_args, kept = replayable(args, kwargs)
    dropped = any(value is not None for name, value in kwargs.items() if name not in kept)
    return dropped or any(value is _do_nothing for value in (*kept_args, *kept.values()))


def replayable(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Without streamers and callbacks. A function named like `prefix_allowed_tokens_fn` stays."""
    kept = {
        name: _do_nothing if _is_callback(value) and not name.endswith("_fn") else value
        for name, value in without_callbacks(kwargs).items()
    }
    return tuple(_do_nothing if _is_callback(value) else value for value in args), kept
