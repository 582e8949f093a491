"""The tensors in a file from torch.save, found without importing or calling what it names.

It takes what `torch.load(weights_only=True)` takes. That function cannot stand in: it reads the
older format whole, and does not say where a tensor's bytes are.
"""

import math
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import IO, Any, NamedTuple

from torchmedic.checkpoints.floats import FLOATS, PARTS
from torchmedic.checkpoints.stored import Stored
from torchmedic.core.errors import TorchmedicError

_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "QInt32": "int32",
}
# Names that a checkpoint mentions and never calls: dtypes, quantisation schemes, classes.
_LABEL = re.compile(
    r"torch\.((b?float|complex|q?u?int|bits)\d\w*|bool|per_\w+|Tensor|nn\.parameter\.Parameter"
    r"|(cuda\.|storage\.)?\w+Storage)"
)


class _Storage(NamedTuple):
    key: str
    dtype: str
    size: int
    offset: int = 0


class _Tensor(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str


def _tensor(storage: _Storage, offset: int, shape: Any, strides: Any, *_: Any) -> _Tensor:
    return _Tensor(storage, storage.offset + offset, tuple(shape), tuple(strides), storage.dtype)


_STAND_INS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": dict,
    "torch.Size": tuple,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": lambda *args: _tensor(*args)._replace(dtype=args[6]),
    "torch._utils._rebuild_qtensor": lambda *args: {"": _tensor(*args), "scales": args[4][1]},
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._utils._rebuild_nested_tensor": lambda buffer, *_: buffer,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda data, *_: data,
    "torch._utils._rebuild_sparse_tensor": lambda layout, parts: parts[
        1 if layout == "torch.sparse_coo" else 2
    ],
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, kind, args, state: rebuild(*args),
    "torch.serialization._get_layout": lambda name: name,
    "builtins.set": list,
}
_HOLD_NO_TENSOR = (
    "torch.device",
    "torch._utils._rebuild_meta_tensor_no_storage",
    "builtins.bytearray",
    "builtins.bytes",
    "builtins.complex",
    "_codecs.encode",
)


def needs_code(what: str) -> TorchmedicError:
    return TorchmedicError(
        f"it needs pickled code ({what}), which scan never runs",
        "if you trust it, load it yourself and save the tensors alone, such as with "
        "torch.save(model.state_dict(), FILE)",
    )


class _Reader(pickle._Unpickler):
    """The unpickler in Python. In the C one, a damaged memo index allocates gigabytes."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin-1")
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        full = f"{module.replace('__builtin__', 'builtins')}.{name}"
        if full in _STAND_INS:
            # A pickle can set attributes on what it is given, so it gets nothing shared.
            return lambda *args: _STAND_INS[full](*args)
        if full in _HOLD_NO_TENSOR:
            return lambda *_: None
        if _LABEL.fullmatch(full):
            return name
        raise needs_code(full)

    def persistent_load(self, saved: Any) -> _Storage:
        _, kind, key, _, size, *view = saved
        storage = _Storage(key, _STORAGES.get(kind.removesuffix("Storage"), "uint8"), size)
        self.storages.setdefault(key, storage)
        return storage._replace(offset=view[0][1], size=view[0][2]) if any(view) else storage


def _width(dtype: str) -> int:
    if dtype in PARTS:
        return 2 * _width(PARTS[dtype])
    return FLOATS[dtype].size if dtype in FLOATS else int(re.sub(r"\D", "", dtype)) // 8


def _named(root: Any) -> Iterator[tuple[str, _Tensor]]:
    """Tensors at any depth, in the order of the file, named by their keys joined with dots."""
    pending, seen = [("", root)], set()
    while pending:
        name, value = pending.pop()
        if isinstance(value, _Storage):
            value = _tensor(value, 0, [value.size], [1])
        if isinstance(value, _Tensor):
            yield name or "tensor", value
        elif isinstance(value, dict | list | tuple | set) and id(value) not in seen:
            seen.add(id(value))
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += reversed([(f"{name}.{key}".strip("."), item) for key, item in items])


def _stored(name: str, tensor: _Tensor, order: str, available: int) -> Stored:
    """Placed from the start of its storage, which has `available` bytes in the file."""
    steps = tuple(zip(tensor.shape, tensor.strides, strict=True))
    stored = Stored(name, tensor.dtype, tensor.shape, 0, None, steps, order)
    if not stored.format or not math.prod(tensor.shape):
        return stored
    width = _width(tensor.dtype)
    last = tensor.offset + sum((size - 1) * stride for size, stride in steps)
    if min((tensor.offset, 0, *tensor.shape, *tensor.strides)) < 0 or last >= available // width:
        raise ValueError(f"{name!r} lies outside its storage")
    return replace(stored, offset=tensor.offset * width)


def in_archive(archive: zipfile.ZipFile, folder: str) -> list[Stored]:
    mark = f"{folder}/byteorder"
    order = ">" if mark in archive.namelist() and archive.read(mark) == b"big" else "<"
    with archive.open(f"{folder}/data.pkl") as file:
        root = _Reader(file).load()
    return [
        replace(_stored(name, tensor, order, info.file_size), member=info.filename)
        for name, tensor in _named(root)
        for info in [archive.getinfo(f"{folder}/data/{tensor.storage.key}")]
    ]


def in_stream(file: IO[bytes]) -> list[Stored]:
    """The format before torch 1.6: five pickles, then each storage behind its length."""
    magic = _Reader(file).load()
    if not isinstance(magic, int) or magic != _MAGIC:
        raise ValueError("it is a pickle that torch.save did not write")
    for _ in ("version", "system"):
        _Reader(file).load()
    reader = _Reader(file)
    root, keys = reader.load(), _Reader(file).load()
    position, places = file.tell(), {}
    for key in keys:
        length = reader.storages[key].size * _width(reader.storages[key].dtype)
        places[key] = position + 8, length
        position += 8 + length
    if position > file.seek(0, 2):
        raise EOFError("it ends early")
    return [
        replace(stored, offset=start + stored.offset)
        for name, tensor in _named(root)
        for start, length in [places[tensor.storage.key]]
        for stored in [_stored(name, tensor, "<", length)]
    ]
