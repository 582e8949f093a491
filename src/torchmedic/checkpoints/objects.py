"""What the records of a pickle stand for: tensors, containers, NumPy values, or nothing known."""

import re
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from torchmedic.checkpoints.contents import StateDict, TorchValue, Unbuilt
from torchmedic.checkpoints.stored import Stored, item_bytes

_DICTS = ("collections.OrderedDict", "collections.Counter", "collections.defaultdict")
_NAMESPACES = ("argparse.Namespace", "types.SimpleNamespace")
# The dtypes and the quantisation schemes.
_TORCH_CONSTANT = re.compile(r"torch\.((b?float|complex|q?u?int|bits)\d\w*|bool|per_\w+)")
_NUMPY_NUMBER = re.compile(r"[biufc]\d+")


def _tensor(whole: Stored, offset: int, shape: Any, strides: Any, flags: Any = None) -> Stored:
    """A view of `whole`, which is all of a storage."""
    return replace(
        whole,
        shape=tuple(shape),
        offset=whole.offset + offset * item_bytes(whole.dtype),
        strides=tuple(strides),
        conjugated=bool(flags and flags.get("conj")),
        negated=bool(flags and flags.get("neg")),
    ).checked()


def _tensor_v2(*args: Any) -> Stored:
    whole, offset, shape, strides, _requires_grad, _hooks, *flags = args
    return _tensor(whole, offset, shape, strides, *flags)


def _tensor_v3(*args: Any) -> Stored:
    whole, offset, shape, strides, _requires_grad, _hooks, dtype, *flags = args
    typed = replace(whole, dtype=dtype.kind.removeprefix("torch."))
    return _tensor(typed, offset, shape, strides, *flags)


def _sparse(layout: TorchValue, parts: tuple[Any, ...]) -> TorchValue:
    values = parts[1] if layout.kind == "torch.sparse_coo" else parts[2]
    return TorchValue("sparse", (layout, *parts), {"": values})


def _quantized(*args: Any) -> TorchValue:
    whole, offset, shape, strides, quantizer, *_ = args
    integers = _tensor(whole, offset, shape, strides)
    return TorchValue("quantized", (integers, quantizer), {"": integers, "scales": quantizer[1]})


def _numpy_scalar(dtype: Any, data: Any = b"") -> Any:
    if isinstance(dtype, np.dtype):
        return np.frombuffer(_as_bytes(data), dtype)[0]
    return Unbuilt("numpy.generic")


def _numpy_array(data: Any, dtype: Any, shape: Any, order: str, axes: Any = None) -> Any:
    if not isinstance(dtype, np.dtype):
        return Unbuilt("numpy.ndarray", {"": data})
    values = np.frombuffer(_as_bytes(data), dtype)
    return values.reshape(shape).transpose(axes) if axes else values.reshape(shape, order=order)  # type: ignore[call-overload]


def _as_bytes(data: Any = b"", *encoding: str) -> bytes:
    """Protocol 2 has no bytes, and writes them as text in Latin-1."""
    return data if isinstance(data, bytes) else str.encode(data, "latin-1")


# What a call of each name gives, from its arguments alone.
CALLS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda data, *_: data,
    "torch._utils._rebuild_meta_tensor_no_storage": lambda *_: Unbuilt("meta tensor"),
    "torch._utils._rebuild_nested_tensor": lambda *args: TorchValue("nested", args, {"": args[0]}),
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    # A subclass of Tensor is read as a plain tensor.
    "torch._tensor._rebuild_from_type_v2": lambda call, _, args, state: CALLS[call.name](*args),
    "torch.serialization._get_layout": lambda name: TorchValue(str(name)),
    "torch.device": lambda *args: TorchValue("device", args),
    "torch.Size": tuple,
    "numpy._core.multiarray.scalar": _numpy_scalar,
    "numpy._core.numeric._frombuffer": _numpy_array,
    "builtins.bytearray": _as_bytes,
    "builtins.bytes": _as_bytes,
    "builtins.complex": complex,
    "builtins.frozenset": frozenset,
    "builtins.set": set,
    "_codecs.encode": _as_bytes,
}


def named(name: str) -> TorchValue | Unbuilt:
    """What a class, a function or a constant stands for where it is not called."""
    return TorchValue(name) if _TORCH_CONSTANT.fullmatch(name) else Unbuilt(name)


def _attributes(state: Any) -> dict[Any, Any]:
    if isinstance(state, dict):
        return state
    return {} if state is None else {"state": state}


def make_object(
    name: str, args: Any, state: Any, items: dict[Any, Any], elements: list[Any]
) -> Any:
    if name in CALLS:
        return CALLS[name](*args)
    if name == "numpy.dtype" and _NUMPY_NUMBER.fullmatch(args[0]):
        return np.dtype(args[0]).newbyteorder(state[1])
    if name == "numpy._core.multiarray._reconstruct" and len(state) == 5:
        _version, shape, dtype, fortran, data = state
        return _numpy_array(data, dtype, shape, "F" if fortran else "C")
    attributes = dict(_attributes(state))
    if name in _NAMESPACES:
        return Namespace(**attributes)
    if name in _DICTS or items:
        metadata = dict(attributes.pop("_metadata", {})) if name in _DICTS else {}
        given = args[0] if args and name in _DICTS and isinstance(args[0], dict | list) else {}
        mapping = StateDict(dict(given) | attributes | items)
        mapping._metadata = metadata
        return mapping
    if elements and not attributes:
        return elements
    if name == "copyreg._reconstructor":
        name, args = args[0].name, args[2:]
    return Unbuilt(name, dict(enumerate([*args, *elements])) | attributes)
