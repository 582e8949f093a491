"""The heap allocator, which decides whether freed memory is reused or given back.

glibc-tuned keeps freed memory for reuse, so that large activations do not fault in afresh on each
call. glibc-lean gives each large block back at once, so that varying sizes cannot fragment the
heap. Both use one arena. jemalloc, tcmalloc and mimalloc are preloaded where they are installed.

Where torch has an allocator of its own, as on aarch64 since 2.10, none of them reaches tensors.
"""

import ctypes.util
import functools
import sys
from collections.abc import Mapping

from torchmedic.catalog.knobs import Knob
from torchmedic.core import malloc
from torchmedic.core.errors import Unavailable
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
    name = "allocator"
    default = "system"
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


KNOB = Allocator()
