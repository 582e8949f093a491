"""The heap allocator.

glibc-tuned keeps freed memory for reuse, so that large activations do not fault in afresh on each
call. glibc-lean gives each large block back at once, so that varying sizes cannot fragment the
heap. Both use one arena. jemalloc, tcmalloc and mimalloc are preloaded where they are installed.
"""

import ctypes
import ctypes.util
import functools
import os
import platform
import sys
from collections.abc import Mapping

from torchmedic.catalog.knobs import Knob
from torchmedic.core.errors import Unavailable
from torchmedic.core.model_info import ModelInfo
from torchmedic.core.records import Value
from torchmedic.core.units import GIB, MIB

# The library's names, and the Debian package that has it.
_LIBRARIES = {
    "jemalloc": (("jemalloc",), "libjemalloc2"),
    "tcmalloc": (("tcmalloc_minimal", "tcmalloc"), "libtcmalloc-minimal4"),
    "mimalloc": (("mimalloc",), "libmimalloc2.0"),
}
_GLIBC = {
    name: {
        "MALLOC_ARENA_MAX": "1",
        "MALLOC_MMAP_THRESHOLD_": str(mapped_from),
        "MALLOC_TRIM_THRESHOLD_": str(kept_free),
    }
    for name, mapped_from, kept_free in [
        ("glibc-tuned", GIB, GIB),
        ("glibc-lean", 6 * MIB, 32 * MIB),
    ]
}


@functools.cache
def _find(allocator: str) -> str | None:
    found = map(ctypes.util.find_library, _LIBRARIES[allocator][0])
    return next(filter(None, found), None) if sys.platform == "linux" else None


def _malloc_owner() -> str:
    """The file that provides this process's malloc. A failed LD_PRELOAD only prints a warning."""
    libc, info = ctypes.CDLL(None), (ctypes.c_char_p * 4)()
    libc.dladdr(ctypes.cast(libc.malloc, ctypes.c_void_p), info)
    return os.fsdecode(info[0] or b"").rpartition("/")[2]


class Allocator(Knob):
    name = "allocator"
    default = "system"
    choices = ("system", *_GLIBC, *_LIBRARIES)
    process = True
    promise = 3

    def environment(self, value: Value, base: Mapping[str, str]) -> dict[str, str]:
        if value in _GLIBC:
            if platform.libc_ver()[0] != "glibc":
                raise Unavailable("this system's C library is not glibc")
            return dict(_GLIBC[str(value)])
        library = _find(str(value))
        if library is None:
            package = _LIBRARIES[str(value)][1]
            raise Unavailable(f"{value} is not installed", f"on Debian: apt-get install {package}")
        return {"LD_PRELOAD": f"{library} {base.get('LD_PRELOAD', '')}".strip()}

    def read_back(self, value: Value) -> str | None:
        owner = _malloc_owner()
        if next((name for name in _LIBRARIES if name in owner), None) != (
            value if value in _LIBRARIES else None
        ):
            return f"malloc comes from {owner}"
        if not _GLIBC.get(str(value), {}).items() <= os.environ.items():
            return "the MALLOC_ variables are not set"
        return None

    def propose(self, info: ModelInfo) -> list[Value]:
        lean = ["glibc-lean"] if info.varying else []
        return [*lean, "glibc-tuned", *filter(_find, _LIBRARIES)]


KNOB = Allocator()
