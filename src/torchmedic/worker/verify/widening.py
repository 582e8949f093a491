"""Keeps a float64 copy of a model in float64, where the model's own code names float32."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchmedic.worker.hooks import replaced

_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}
_IN_PLACE_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


def _is_wide(value: Any) -> bool:
    if type(value) in (list, tuple):
        return any(map(_is_wide, value))
    return isinstance(value, Tensor) and value.dtype in _WIDER.values()


def _widen(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_widen, value))
    if isinstance(value, torch.dtype):
        return _WIDER.get(value, value)
    if isinstance(value, Tensor) and value.dtype in _WIDER:
        return value.to(_WIDER[value.dtype])
    return value


class _StayWide(TorchFunctionMode):
    """An operator with a float64 argument computes in float64.

    What the model computes from integers alone, such as a table of positions, stays in float32:
    that is a constant of the model, and no rounding of its input.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _is_wide([*args, *kwargs.values()]):
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "float":
            return args[0]
        if name == "view" and any(isinstance(arg, torch.dtype) for arg in args):
            raise TypeError("the model reads the bits of its floats")
        in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        written = 1 if in_place else 0
        kwargs = {key: _widen(value) for key, value in kwargs.items()}
        return func(*args[:written], *map(_widen, args[written:]), **kwargs)


@contextmanager
def staying_wide(own_dtype: torch.dtype) -> Iterator[None]:
    """`torch.finfo(x.dtype)` is a constant of the model too, so it answers for `own_dtype`."""
    finfo = torch.finfo

    def own_finfo(dtype: torch.dtype = own_dtype) -> Any:
        return finfo(own_dtype if dtype == torch.float64 else dtype)

    with replaced(vars(torch), "finfo", own_finfo), _StayWide():
        yield
