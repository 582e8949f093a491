"""The two formats of torch.save: where the pickle is, and where each storage is.

`torch.load(weights_only=True)` cannot stand in. It refuses protocol 4 and most of what training
scripts save, reads the older format whole, and does not say where a tensor's bytes are.
"""

import os
import zipfile
from collections.abc import Callable
from typing import IO, Any

from torchmedic.checkpoints.contents import Unbuilt, named_tensors, walk
from torchmedic.checkpoints.pickles import StorageId, interpret, needs_code, unpickle
from torchmedic.checkpoints.stored import Storage, Stored, item_bytes

_MAGIC = 0x1950A86A20F9469CFC6C
# In the older format, each storage follows its number of elements.
_COUNT_BYTES = 8
_STORAGE_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
    "Bool": "bool",
    "QInt32": "qint32",
    "QInt8": "qint8",
    "QUInt8": "quint8",
    "QUInt4x2": "quint4x2",
    "QUInt2x4": "quint2x4",
}


def _declared(saved: StorageId) -> tuple[str, str, int]:
    """A storage's key, dtype and number of elements."""
    _, kind, key, _device, size, *_ = saved.args
    return key, _STORAGE_DTYPES[kind.name.rpartition(".")[2].removesuffix("Storage")], size


def _contents(pickled: Any, locate: Callable[[str], Storage]) -> Any:
    def whole_storage(saved: StorageId) -> Stored:
        key, dtype, size = _declared(saved)
        offset = 0
        # Before torch 0.4, a storage could be a part of another.
        if view := saved.args[5:] and saved.args[5]:
            _, offset, size = view
        return Stored(dtype, (size,), locate(key), offset * item_bytes(dtype)).checked()

    contents = interpret(pickled, whole_storage)
    # An object beside the tensors can be passed over. One that holds them all is a whole model.
    if not any(named_tensors(contents, into_unbuilt=False)):
        for _, value in walk(contents, into_unbuilt=False):
            if isinstance(value, Unbuilt) and (value is contents or any(named_tensors(value))):
                raise needs_code(value.name)
    return contents


def read_zip(archive: zipfile.ZipFile, folder: str) -> Any:
    mark = f"{folder}/byteorder"
    order = ">" if mark in archive.namelist() and archive.read(mark) == b"big" else "<"

    def locate(key: str) -> Storage:
        info = archive.getinfo(f"{folder}/data/{key}")
        return Storage(0, info.file_size, info.filename, order)

    with archive.open(f"{folder}/data.pkl") as file:
        return _contents(unpickle(file), locate)


def read_legacy(file: IO[bytes]) -> Any:
    """The format before torch 1.6: five pickles, and then the storages."""
    magic = unpickle(file)
    if not isinstance(magic, int) or magic != _MAGIC:
        raise ValueError("it is a pickle that torch.save did not write")
    for _ in ("version", "system"):
        unpickle(file)
    saved_ids: list[StorageId] = []
    pickled, keys = unpickle(file, saved_ids), unpickle(file)
    lengths = {key: size * item_bytes(dtype) for key, dtype, size in map(_declared, saved_ids)}
    position, storages = file.tell(), {}
    for key in keys:
        storages[key] = Storage(position + _COUNT_BYTES, lengths[key])
        position += _COUNT_BYTES + lengths[key]
    if position > file.seek(0, os.SEEK_END):
        raise EOFError("it ends early")
    return _contents(pickled, storages.__getitem__)
