"""Giving freed memory back to the system, under whichever allocator runs."""

import ctypes
import sys

# The calls of glibc, tcmalloc, mimalloc and jemalloc. For jemalloc, arena 4096 is all of them.
_RELEASES = {
    "malloc_trim": (0,),
    "MallocExtension_ReleaseFreeMemory": (),
    "mi_collect": (True,),
    "mallctl": (b"arena.4096.purge", None, None, None, ctypes.c_size_t(0)),
}


def trim_heap() -> None:
    """It collects no garbage, which takes a good part of a second in a large program."""
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    for name, arguments in _RELEASES.items():
        if hasattr(libc, name):
            getattr(libc, name)(*arguments)
