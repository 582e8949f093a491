"""Which allocator serves torch's tensors, and how it behaves, found by allocating.

Variables and library names do not tell. A preload can fail, glibc ignores values that it dislikes,
and some builds of torch, such as those for aarch64, have an allocator of their own.
"""

import ctypes
import functools
import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from torchmedic.core.units import MIB

# Above 32 MiB, since glibc retunes itself when it frees a smaller mapped block. No probe is
# written to, so none becomes resident.
LARGE_BLOCK = 40 * MIB
# The flags in the word before each of glibc's blocks.
_IS_MMAPPED, _NON_MAIN_ARENA = 2, 4
_MALLINFO = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    libc.free.restype, libc.free.argtypes = None, [ctypes.c_void_p]
    return libc


@functools.cache
def is_glibc() -> bool:
    return sys.platform == "linux" and platform.libc_ver()[0] == "glibc"


def counts_past_4_gib() -> bool:
    """Before glibc 2.33, its counters have 32 bits."""
    return hasattr(_libc(), "mallinfo2")


@functools.cache
def _mallinfo() -> Any:
    wide = counts_past_4_gib()
    fields = [(name, ctypes.c_size_t if wide else ctypes.c_uint) for name in _MALLINFO.split()]
    function = _libc().mallinfo2 if wide else _libc().mallinfo
    function.restype = type("MallInfo", (ctypes.Structure,), {"_fields_": fields})
    return function


def glibc_live_bytes() -> int:
    info = _mallinfo()()
    return int(info.hblkhd + info.uordblks)


def _counters() -> dict[str, int]:
    """The bytes that each allocator in this process says it has handed out."""
    libc, counters, value = _libc(), {}, ctypes.c_uint64()
    if hasattr(libc, "mallctl"):
        size, nothing = ctypes.c_size_t(ctypes.sizeof(value)), ctypes.c_size_t(0)
        libc.mallctl(b"thread.allocated", ctypes.byref(value), ctypes.byref(size), None, nothing)
        counters["jemalloc"] = value.value
    if hasattr(libc, "MallocExtension_GetNumericProperty"):
        name = b"generic.current_allocated_bytes"
        libc.MallocExtension_GetNumericProperty(name, ctypes.byref(value))
        counters["tcmalloc"] = value.value
    # Last, since tcmalloc answers glibc's call too.
    if is_glibc():
        counters["glibc"] = glibc_live_bytes()
    return counters


def tensor_allocator() -> str | None:
    """glibc, jemalloc, tcmalloc or mimalloc; None if tensors come from anywhere else."""
    import torch

    if sys.platform != "linux":
        return None
    before = _counters()
    tensor = torch.empty(LARGE_BLOCK, dtype=torch.uint8, device="cpu")
    for name, count in _counters().items():
        if count - before[name] > LARGE_BLOCK / 2:  # Other threads may free something meanwhile.
            return name
    if hasattr(_libc(), "mi_is_in_heap_region"):
        _libc().mi_is_in_heap_region.restype = ctypes.c_bool
        if _libc().mi_is_in_heap_region(ctypes.c_void_p(tensor.data_ptr())):
            return "mimalloc"
    return None


def tensors_bypass_malloc() -> bool:
    """Whether torch has an allocator of its own, which no setting or heap profiler reaches."""
    return is_glibc() and tensor_allocator() is None


class Behaviour(NamedTuple):
    """What glibc does with a block that its free memory has no room for."""

    maps_it: bool
    keeps_it_when_freed: bool
    has_one_arena: bool


def glibc_behaviour(size: int) -> Behaviour:
    # On a new thread, which would get an arena of its own if it could.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_probe, size).result()


def _probe(size: int) -> Behaviour:
    libc = _libc()
    # Another size for the arena, since a block that is mapped belongs to none.
    sizes = [4096] + [size] * (_mallinfo()().fordblks // size + 1)
    blocks = [block for block in map(libc.malloc, sizes) if block]
    word = ctypes.sizeof(ctypes.c_size_t)
    flags = [ctypes.c_size_t.from_address(block - word).value for block in blocks]
    for block in reversed(blocks):
        libc.free(block)
    return Behaviour(
        maps_it=any(flag & _IS_MMAPPED for flag in flags),
        keeps_it_when_freed=_mallinfo()().fordblks >= size,
        has_one_arena=not flags[0] & _NON_MAIN_ARENA,
    )
