"""The settings of the process that decide what becomes of its memory."""

import ctypes.util
import functools
import os
import sys
from collections.abc import Mapping

from torchmedic.catalog.knobs import Knob
from torchmedic.core import malloc
from torchmedic.core.errors import Unavailable
from torchmedic.core.machine import hugepage_mode
from torchmedic.core.malloc import tensors_bypass_malloc
from torchmedic.core.units import GIB, MIB, format_size
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Value

# The library's names, and the Debian package that has it.
_LIBRARIES = {
    "jemalloc": (("jemalloc",), "libjemalloc2"),
    "tcmalloc": (("tcmalloc_minimal", "tcmalloc"), "libtcmalloc-minimal4"),
    "mimalloc": (("mimalloc",), "libmimalloc2.0"),
}
_LEAN_MAPS_FROM = 6 * MIB
_GLIBC = {
    # No block is mapped. A high MALLOC_MMAP_THRESHOLD_ would not do: up to glibc 2.34, one above
    # 32 MiB is ignored, and every block from 128 KiB on is then mapped afresh.
    "glibc-tuned": {
        "MALLOC_ARENA_MAX": "1",
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(GIB),
    },
    "glibc-lean": {
        "MALLOC_ARENA_MAX": "1",
        "MALLOC_MMAP_THRESHOLD_": str(_LEAN_MAPS_FROM),
        "MALLOC_TRIM_THRESHOLD_": str(32 * MIB),
    },
}

_MOST_ARENAS = "MALLOC_ARENA_MAX"

_CAPACITIES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")


@functools.cache
def _find(allocator: str) -> str | None:
    found = map(ctypes.util.find_library, _LIBRARIES[allocator][0])
    return next(filter(None, found), None) if sys.platform == "linux" else None


def _glibc_problem(value: Value) -> str | None:
    if value == "glibc-tuned":
        found = malloc.glibc_behaviour(malloc.LARGE_BLOCK)
        if found.maps_it or not found.keeps_it_when_freed:
            return "glibc gives large blocks back when they are freed"
    else:
        smaller = malloc.glibc_behaviour(_LEAN_MAPS_FROM // 2)
        found = malloc.glibc_behaviour(_LEAN_MAPS_FROM)
        if smaller.maps_it or not found.maps_it:
            return f"glibc does not map blocks from {format_size(_LEAN_MAPS_FROM)} on"
    return None if found.has_one_arena else "glibc uses more than one arena"


class Allocator(Knob):
    """The heap allocator, which decides whether freed memory is reused or given back.

    glibc-tuned keeps freed memory for reuse, so that large activations do not fault in afresh on
    each call. glibc-lean gives each large block back at once, so that varying sizes cannot fragment
    the heap. Both use one arena. jemalloc, tcmalloc and mimalloc are preloaded where they are
    installed.

    Where torch has an allocator of its own, as on aarch64 since 2.10, none of them reaches tensors.
    """

    name = "allocator"
    choices = ("system", *_GLIBC, *_LIBRARIES)
    process = True
    promise = 3
    group = "memory"
    changes_numbers = False

    def environment(self, value: Value, base: Mapping[str, str]) -> dict[str, str]:
        if value in _GLIBC:
            if not malloc.is_glibc():
                raise Unavailable("this system's C library is not glibc")
            return dict(_GLIBC[str(value)])
        library = _find(str(value))
        if library is None:
            raise Unavailable(f"{value} is not installed", self.install_command(value))
        return {"LD_PRELOAD": f"{library} {base.get('LD_PRELOAD', '')}".strip()}

    def install_command(self, value: Value) -> str | None:
        if value not in _LIBRARIES:
            return None
        return f"apt-get install {_LIBRARIES[str(value)][1]}  # on Debian or Ubuntu"

    def read_back(self, value: Value) -> str | None:
        found = malloc.tensor_allocator()
        if value == "system":
            return f"tensors come from {found}" if found in _LIBRARIES else None
        if found is None:
            return "tensors do not come from it: this torch may have an allocator of its own"
        if found != ("glibc" if value in _GLIBC else value):
            return f"tensors come from {found}"
        return _glibc_problem(value) if value in _GLIBC else None

    def propose(self, info: ModelInfo) -> list[Value]:
        lean = ["glibc-lean"] if info.varying else []
        return [*lean, "glibc-tuned", *filter(_find, _LIBRARIES)]

    def conflicts(self, value: Value) -> tuple[str, ...]:
        return ("arenas",) if value in _LIBRARIES else ()


class Arenas(Knob):
    """The most heap arenas that glibc makes. With one, threads reuse each other's freed memory.

    By default each thread gets its own, up to eight a core, and what it frees stays there. So each
    thread that has ever called the model keeps a request's worth of memory.
    """

    name = "arenas"
    choices = ("default",)
    forms = ("a count from 1 to 4096",)
    counts = range(1, 4097)
    process = True
    promise = 4
    group = "memory"
    changes_numbers = False

    def environment(self, value: Value, base: Mapping[str, str]) -> dict[str, str]:
        if not malloc.is_glibc():
            raise Unavailable("this system's C library is not glibc")
        return {_MOST_ARENAS: str(value)}

    def read_back(self, value: Value) -> str | None:
        if os.environ.get(_MOST_ARENAS) != (None if value == self.default else str(value)):
            return f"{_MOST_ARENAS} is {os.environ.get(_MOST_ARENAS, 'not set')}"
        if value == self.default:
            return None
        if (found := malloc.tensor_allocator()) != "glibc":
            return f"tensors come from {found or 'an allocator that torch brings along'}"
        if value == 1 and not malloc.glibc_behaviour(malloc.LARGE_BLOCK).has_one_arena:
            return "glibc uses more than one arena"
        return None

    def propose(self, info: ModelInfo) -> list[Value]:
        return [1] if info.callers > 1 else []


class Cache(Knob):
    """How many kernels oneDNN and ideep keep, each built for one layer and one input shape.

    With varying shapes the default of 1024 pins a fragmented heap. A capacity below the model's
    number of distinct layers rebuilds kernels on every request.
    """

    name = "cache"
    choices = ("default",)
    forms = ("a capacity of 0 or more",)
    counts = range(2**31)
    process = True
    promise = 4
    group = "memory"
    changes_numbers = False

    def environment(self, value: Value, base: Mapping[str, str]) -> dict[str, str]:
        # ideep segfaults at a capacity of 0.
        return dict(zip(_CAPACITIES, (str(value), str(max(1, int(value)))), strict=True))

    def read_back(self, value: Value) -> str | None:
        # torch exports no getter for either cache, and both read only the environment.
        wanted = {} if value == self.default else self.environment(value, {})
        for name in _CAPACITIES:
            if os.environ.get(name) != wanted.get(name):
                return f"{name} is {os.environ.get(name, 'not set')}"
        return None

    def propose(self, info: ModelInfo) -> list[Value]:
        return [16, 128] if info.varying else []


def _torch_asks_for_hugepages() -> bool:
    """Whether the kernel has marked the mapping of a new, large tensor as advised."""
    import torch

    if hugepage_mode() is None:
        return False
    tensor = torch.empty(64 * MIB, dtype=torch.uint8, device="cpu")
    address, inside = tensor.data_ptr() + 32 * MIB, False
    with open("/proc/self/smaps") as smaps:  # noqa: PTH123
        for line in smaps:
            first = line.split()[0]
            if not first.endswith(":"):
                start, end = (int(edge, 16) for edge in first.split("-"))
                inside = start <= address < end
            elif inside and first == "VmFlags:":
                return "hg" in line.split()
    return False


class HugePages(Knob):
    """Back tensors of 2 MiB and more with transparent huge pages.

    A large activation is mapped afresh on each call, and every 4 KiB of it then costs a page fault.
    """

    name = "hugepages"
    choices = ("off", "on")
    process = True
    promise = 5
    changes_numbers = False

    def environment(self, value: Value, base: Mapping[str, str]) -> dict[str, str]:
        if hugepage_mode() in (None, "never"):
            raise Unavailable("transparent huge pages are off in this kernel")
        return {"THP_MEM_ALLOC_ENABLE": "1"}

    def read_back(self, value: Value) -> str | None:
        if os.environ.get("THP_MEM_ALLOC_ENABLE") != "1":
            return None if value == "off" else "THP_MEM_ALLOC_ENABLE is not set"
        if value == "off":
            return "THP_MEM_ALLOC_ENABLE is set in the environment"
        # Such an allocator may ask for huge pages by itself, whatever the variable says.
        if tensors_bypass_malloc():
            return "this torch has an allocator of its own, which the setting does not reach"
        return None if _torch_asks_for_hugepages() else "torch does not ask for huge pages"

    def propose(self, info: ModelInfo) -> list[Value]:
        return ["on"] if info.largest_input >= MIB else []
