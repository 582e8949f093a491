"""A parameter that has given up its memory, because a kernel holds the weight in packed form."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.calls.trees import tensors

_lock = threading.RLock()
# What model code may ask of a weight without needing its values.
_PROPERTIES = ("shape", "ndim", "dtype", "device", "layout", "requires_grad", "grad", "is_leaf")
_FLAGS = ("is_cpu", "is_cuda", "is_meta", "is_sparse", "is_mkldnn", "is_nested", "is_quantized")
_METHODS = ("size", "dim", "numel", "element_size", "is_floating_point", "is_inference")
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES + _FLAGS),
    *(getattr(Tensor, name) for name in _METHODS),
}
# Set on a parameter whose values came back from a kernel, and so may differ in rounding.
_UNPACKED = "_torchmedic_unpacked"


class _Source:
    """Where the values are: in the user's model while that lives, and in any case in a kernel."""

    def __init__(self, weight: Tensor, unpack: Callable[[], Tensor]) -> None:
        self.storage = weakref.ref(weight.untyped_storage())
        self.view = weight.storage_offset(), weight.shape, weight.stride()
        self.unpack = unpack

    def original(self, dtype: torch.dtype) -> Tensor | None:
        storage = self.storage()
        if storage is None:
            return None
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *self.view)


class Placeholder(nn.Parameter):
    """Knows its shape and type. The first use of its values makes it a real parameter again."""

    _source: _Source

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _METADATA:
            for tensor in tensors((args, kwargs)):
                _restore(tensor)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), _parameter(values(self).clone(), is_exact(self)))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _parameter, (values(self), is_exact(self))


def _parameter(data: Tensor, exact: bool) -> nn.Parameter:
    weight = nn.Parameter(data, requires_grad=False)
    if not exact:
        setattr(weight, _UNPACKED, True)
    return weight


def release(weight: nn.Parameter, unpack: Callable[[], Tensor]) -> None:
    """Free the memory of `weight`, whose values `unpack` can compute again."""
    with _lock, torch.inference_mode(False):
        if type(weight) is not nn.Parameter or weight.requires_grad:
            return
        weight._source = _Source(weight, unpack)  # type: ignore[attr-defined]
        # An extension that reads the memory behind torch's back gets NaN, not plausible numbers.
        nothing = weight.new_full((), torch.nan).expand(weight.shape)
        weight.__class__ = Placeholder
        with torch._C.DisableTorchFunctionSubclass():
            weight.data = nothing


def values(weight: Tensor) -> Tensor:
    """The values of a parameter, for reading only. A placeholder stays one."""
    with _lock, torch.inference_mode(False):
        if not isinstance(weight, Placeholder):
            return weight.detach()
        original = weight._source.original(weight.dtype)
        return weight._source.unpack() if original is None else original


def is_exact(weight: Tensor) -> bool:
    """Whether the values are, to the last bit, those that the user loaded."""
    if isinstance(weight, Placeholder) and weight._source.storage() is None:
        return False
    return not hasattr(weight, _UNPACKED)


def _restore(weight: Tensor) -> None:
    with _lock, torch.inference_mode(False):
        if not isinstance(weight, Placeholder):
            return
        if not is_exact(weight):
            setattr(weight, _UNPACKED, True)
        data = values(weight).clone()
        with torch._C.DisableTorchFunctionSubclass():
            weight.data = data
        del weight._source
        weight.__class__ = nn.Parameter  # type: ignore[assignment]
