"""Keeps a graph's weights from going stale.

A graph reads the model's own memory where it can, so it only has to know that this has not moved.
What it has copied is known by a digest of its source. That is checked on every call, unless torch's
copy-on-write mark shows that nothing has asked to write there since.
"""

import ctypes
import mmap
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from ctypes import c_int64, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from torchmedic.calls.layout import is_ordinary
from torchmedic.kernels.native import library
from torchmedic.kernels.native.arena import Arena
from torchmedic.kernels.native.executor import Value, read_tensor, tensor_at

Made = TypeVar("Made")
# Up to this size, a digest is as quick as reading the mark.
_ALWAYS_DIGESTED_BYTES = 4096
# What NumPy has mapped, NumPy may write to. These are mapped by torch and safetensors.
_CHECKPOINT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def _storage_address(tensor: Tensor) -> int:
    return int(read_tensor(tensor).data or 0) - int(tensor.storage_offset()) * tensor.itemsize


def _has_one_holder(tensor: Tensor) -> bool:
    """Any other may be NumPy's or DLPack's, which would write without clearing the mark."""
    storage = tensor.untyped_storage()
    holders = torch._C._storage_Use_Count(storage._cdata) - 1
    references: int = tensor._use_count()  # type: ignore[attr-defined]
    return bool(holders == references == 1 and not storage.is_shared())


def _is_mapped_checkpoint(address: int) -> bool:
    with suppress(OSError), Path("/proc/self/maps").open(errors="replace") as mappings:
        for line in mappings:
            span, access, *_, path = line.split(maxsplit=5)
            start, end = (int(edge, 16) for edge in span.split("-"))
            if start <= address < end:
                # A hub's cache keeps its files under their hashes.
                is_checkpoint = path.strip().endswith(_CHECKPOINT_SUFFIXES) or "/blobs/" in path
                return access.endswith("p") and is_checkpoint
    return False


class Source:
    """The memory of a weight that some graph has copied. All graphs share one for each."""

    # Counts the changes that were found in any source. Marking it again hides them otherwise.
    changes = 0
    _all: ClassVar["weakref.WeakValueDictionary[int, Source]"] = weakref.WeakValueDictionary()
    _lock = threading.Lock()

    def __init__(self, weight: Tensor) -> None:
        self.weight, self.digest = weight, 0
        self._marked_at = 0

    @classmethod
    def of(cls, weight: Tensor) -> "Source":
        source = cls._all.get(id(weight))
        if source is None:
            source = cls._all[id(weight)] = Source(weight)
            source._leave_the_file()
        return source

    @property
    def is_small(self) -> bool:
        return self.weight.untyped_storage().nbytes() <= _ALWAYS_DIGESTED_BYTES

    def refresh(self, thorough: bool = False) -> int:
        """The digest as it is now."""
        weight, address = self.weight, _storage_address(self.weight)
        if not thorough and self._marked_at == address and _is_marked(weight):
            return self.digest
        self._marked_at = 0
        # The mark comes first, so that a write during the digest clears it.
        is_marked = not self.is_small and self._mark()
        digest = library.load().digest(address, weight.untyped_storage().nbytes())
        if digest != self.digest:
            Source.changes += bool(self.digest)
            self.digest = digest
        self._marked_at = address if is_marked else 0
        return self.digest

    def _mark(self) -> bool:
        if _is_marked(self.weight):
            return True
        if not self.weight.untyped_storage().resizable() or not _has_one_holder(self.weight):
            return False
        if not Source._lock.acquire(blocking=False):
            return False
        try:
            with suppress(RuntimeError), torch.no_grad():
                torch._lazy_clone(self.weight)
        finally:
            Source._lock.release()
        return bool(_is_marked(self.weight))

    def _leave_the_file(self) -> None:
        """Only torch's own memory can be marked, and `from_pretrained` maps a checkpoint."""
        weight = self.weight
        storage, address = weight.untyped_storage(), _storage_address(weight)
        if storage.resizable() or self.is_small or not _has_one_holder(weight):
            return
        if not _is_mapped_checkpoint(address):
            return
        with torch.inference_mode(weight.is_inference()):
            view = weight.storage_offset(), weight.shape, weight.stride()
            weight.data = weight.new_empty(0).set_(storage.clone(), *view)
        # An operator on another thread may still be reading it, so only its pages are given up.
        self._mapped = storage
        start = address + -address % mmap.PAGESIZE
        length = (address + storage.nbytes() - start) // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def lazy_copy(weight: Tensor) -> Tensor:
    """An independent copy, which shares the memory until either is written, where that is safe."""
    with torch.no_grad():
        if not (is_ordinary(weight) and weight.numel() and library.is_available()):
            return weight.detach().clone()
        source = Source.of(weight)
        source.refresh()
        return torch._lazy_clone(weight) if _is_marked(weight) else weight.detach().clone()


@dataclass(frozen=True, eq=False)
class Constant:
    """A view of one of the model's weights, or a value that was computed from some."""

    # Equal for equal values of the sources.
    key: Hashable
    sources: tuple[Tensor, ...]
    # A view's offset in bytes from its weight, its type, sizes and strides.
    view: tuple[int, torch.dtype, tuple[int, ...], tuple[int, ...]] | None = None
    computed: Any = None

    @classmethod
    def viewing(cls, weight: Tensor, tensor: Tensor) -> "Constant":
        offset = (read_tensor(tensor).data or 0) - (read_tensor(weight).data or 0)
        view = offset, tensor.dtype, tuple(tensor.shape), tensor.stride()
        return cls((id(weight), view), (weight,), view)

    @property
    def tensor(self) -> Tensor:
        """A view is no holder of the weight's storage, and is good until that moves."""
        if self.view is None:
            return self.computed  # type: ignore[no-any-return]
        offset, *form = self.view
        return tensor_at((read_tensor(self.sources[0]).data or 0) + offset, *form)  # type: ignore[arg-type]


class Copies:
    """What one lowering has made of the weights. `shared` serves all graphs of a model."""

    def __init__(self, shared: "weakref.WeakValueDictionary[Hashable, Any]") -> None:
        self._shared = shared
        self.digests: dict[Source, int] = {}
        self.arena = Arena()

    def make(self, what: Any, parts: Iterable[Constant], make: Callable[[], Made]) -> Made:
        """`make()`, unless some graph has made `what` from the same values."""
        key = what, *(self.key_of(part) for part in parts)
        made = self._shared.get(key)
        if made is None:
            made = make()
            with suppress(TypeError):  # It is a number or a tuple.
                self._shared[key] = made
        return made

    def key_of(self, constant: Constant) -> Hashable:
        sources = [Source.of(weight) for weight in constant.sources]
        for source in sources:
            if source not in self.digests:
                self.digests[source] = source.refresh()
        return constant.key, *(self.digests[source] for source in sources)


class _TensorGuard(ctypes.Structure):
    _fields_ = (
        ("tensor", c_void_p),
        ("storage", c_void_p),
        ("bytes", c_int64),
        ("digest", c_uint64),
        ("value", Value),
    )


class WeightGuards:
    def __init__(self, weights: Sequence[Tensor], digests: dict[Source, int]) -> None:
        self._weights = [weight for weight in weights if is_ordinary(weight)]
        # Whatever the program does to a weight meanwhile, its memory outlives a running call.
        self._storages = [weight.untyped_storage() for weight in self._weights]
        self._table = (_TensorGuard * len(self._weights))()
        small = {id(source.weight): digest for source, digest in digests.items() if source.is_small}
        for guard, weight, storage in zip(self._table, self._weights, self._storages, strict=True):
            guard.tensor = id(weight)
            read_tensor(weight, guard.value)
            if id(weight) in small:
                guard.storage, guard.bytes = _storage_address(weight), storage.nbytes()
                guard.digest = small[id(weight)]
        self._large = {source: digest for source, digest in digests.items() if not source.is_small}
        self._marked = [source.weight for source in self._large]
        self._changes = -1
        self._tensors_hold = library.load().tensors_hold

    def hold(self, thorough: bool = False) -> bool:
        """`thorough` also sees writes through an address that the program has kept."""
        if not self._tensors_hold(self._table, len(self._weights)):
            return False
        changes = Source.changes
        if not thorough and changes == self._changes and all(map(_is_marked, self._marked)):
            return True
        if any(source.refresh(thorough) != digest for source, digest in self._large.items()):
            return False
        self._changes = changes
        return True
