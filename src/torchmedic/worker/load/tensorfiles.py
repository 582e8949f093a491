"""Real tensors from what the checkpoint reader found in a file."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmedic.checkpoints.contents import StateDict, TorchValue, Unbuilt
from torchmedic.checkpoints.floats import PARTS
from torchmedic.checkpoints.reading import Reader, explained, read_contents
from torchmedic.checkpoints.shards import find_checkpoint
from torchmedic.checkpoints.stored import Storage, Stored, item_bytes
from torchmedic.core.errors import TorchmedicError


def load_tensors(path: Path, what: str) -> Any:
    """What a file holds, or what shards hold together. `what` is the flag that named it.

    An object that only pickled code could rebuild stays `Unbuilt`.
    """
    shards = find_checkpoint(path, what).shards
    try:
        parts = {shard: _load_file(shard) for shard in shards}
        return _joined(path, parts) if len(shards) > 1 else parts[shards[0]]
    except TorchmedicError as error:
        raise TorchmedicError(f"{what}: {error.message}", error.hint) from error


def from_numpy(array: np.ndarray[Any, Any]) -> Tensor:
    """A copy, since torch takes neither a read-only array nor a foreign byte order."""
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))


def _load_file(path: Path) -> Any:
    contents = read_contents(path)
    with explained(path), path.open("rb") as file:
        return _Builder(Reader(file)).build(contents)


def _joined(path: Path, parts: dict[Path, Any]) -> dict[Any, Any]:
    joined: dict[Any, Any] = {}
    for shard, part in parts.items():
        if not isinstance(part, dict) or not joined.keys().isdisjoint(part):
            raise TorchmedicError(
                f"the {len(parts)} files of '{path}' are not shards of one checkpoint",
                f"name one of them, such as {shard}",
            )
        joined |= part
    return joined


class _Builder:
    """Values are copied out of the file: the pages of a mapped one would count as growth."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._storages: dict[Storage, torch.UntypedStorage] = {}
        self._built: dict[int, Any] = {}

    def build(self, value: Any) -> Any:
        if id(value) not in self._built:
            self._built[id(value)] = self._convert(value)
        return self._built[id(value)]

    def _convert(self, value: Any) -> Any:
        if isinstance(value, Stored):
            return self._tensor(value)
        if isinstance(value, TorchValue):
            return self._torch_value(value)
        if isinstance(value, dict):
            built = StateDict({key: self.build(item) for key, item in value.items()})
            built._metadata = getattr(value, "_metadata", {})
            return built if built._metadata else dict(built)
        if isinstance(value, Namespace):
            return Namespace(**{key: self.build(item) for key, item in vars(value).items()})
        if isinstance(value, list | tuple | set | frozenset):
            return type(value)([self.build(item) for item in value])
        return value

    def _storage(self, stored: Stored) -> torch.UntypedStorage:
        storage = stored.storage
        if storage not in self._storages:
            data = torch.empty(storage.length, dtype=torch.uint8)
            self._reader.read_into(storage, data.numpy())
            width = item_bytes(PARTS.get(stored.dtype, stored.dtype))
            if not np.dtype(f"{storage.order}u{width}").isnative:
                data.numpy().view(f"u{width}").byteswap(inplace=True)
            self._storages[storage] = data.untyped_storage()
        return self._storages[storage]

    def _tensor(self, stored: Stored) -> Any:
        dtype = vars(torch).get(stored.dtype)
        if not isinstance(dtype, torch.dtype):
            return Unbuilt(f"array of {stored.dtype}")
        offset = stored.offset // dtype.itemsize
        tensor = torch.empty(0, dtype=dtype)
        tensor.set_(self._storage(stored), offset, stored.shape, stored.strides or ())
        if stored.conjugated:
            tensor = tensor.conj_physical()
        return -tensor if stored.negated else tensor

    def _torch_value(self, value: TorchValue) -> Any:
        if value.kind == "quantized":
            return self._quantized(*value.args)
        args = self.build(value.args)
        if value.kind == "sparse":
            return _sparse(*args)
        if value.kind == "nested":
            return torch._utils._rebuild_nested_tensor(*args)
        if value.kind == "device":
            return torch.device(*args)
        constant = vars(torch).get(value.kind.removeprefix("torch."))
        if not isinstance(constant, torch.dtype | torch.layout | torch.qscheme):
            return Unbuilt(value.kind)
        return constant

    def _quantized(self, integers: Stored, quantizer: Any) -> Any:
        dtype = vars(torch)[integers.dtype]
        storage = torch.TypedStorage(
            wrap_storage=self._storage(integers), dtype=dtype, _internal=True
        )
        place = integers.offset // dtype.itemsize, integers.shape, integers.strides
        return torch._utils._rebuild_qtensor(storage, *place, self.build(quantizer), False, None)


def _sparse(layout: torch.layout, *parts: Any) -> Tensor:
    """Checked, since an index out of range would crash the first operator that used it."""
    if layout == torch.sparse_coo:
        indices, values, size, *flags = parts
        coalesced = flags[0] if flags else None
        return torch.sparse_coo_tensor(
            indices, values, size, is_coalesced=coalesced, check_invariants=True
        )
    return torch.sparse_compressed_tensor(*parts, layout=layout, check_invariants=True)
