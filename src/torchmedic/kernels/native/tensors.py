"""Which tensors the C code may be given."""

from typing import Any

import torch
from torch import Tensor

_FLOAT32 = torch.float32
_CPU = torch.device("cpu")
_dispatch_keys = torch._C._dispatch_keys


def _ordinary_dispatch_keys() -> tuple[Any, Any]:
    with torch.inference_mode(True):
        inference = _dispatch_keys(torch.empty(0, device=_CPU))
    with torch.inference_mode(False):
        return inference, _dispatch_keys(torch.empty(0, device=_CPU))


_ORDINARY_KEYS = _ordinary_dispatch_keys()


def is_readable(x: Any, dtype: torch.dtype = _FLOAT32) -> bool:
    """Whether `x` is a tensor of `dtype` whose values simply lie in this process's memory.

    The dispatch keys rule out other devices, sparse and nested tensors, lazily negated views and
    the wrappers of vmap, all at once.
    """
    return (
        type(x) is Tensor
        and x.dtype is dtype
        and _dispatch_keys(x) in _ORDINARY_KEYS
        and not (x.requires_grad and torch.is_grad_enabled())
    )


def is_laid_out_as(x: Any, shape: tuple[int, ...], layout: torch.memory_format) -> bool:
    return is_readable(x) and x.shape == shape and x.is_contiguous(memory_format=layout)


def is_channels_last_image(x: Any) -> bool:
    """False for one that is contiguous too, from which torch's operators make a contiguous one."""
    if not is_readable(x) or x.dim() != 4 or x.is_contiguous():
        return False
    return bool(x.is_contiguous(memory_format=torch.channels_last))
