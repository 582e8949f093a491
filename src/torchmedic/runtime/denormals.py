"""Flush subnormal numbers on all of torch's threads; torch itself sets only the calling one."""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from torchmedic.core.errors import Unavailable

_TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_SUBNORMAL = 5e-324


def _is_flushing() -> bool:
    """torch has no getter, but Python's own arithmetic obeys the thread's mode."""
    return _SUBNORMAL * 2 == 0


@functools.cache
def _parallel() -> Any:
    """The entry to torch's OpenMP pool, which oneDNN and MKL share.

    As for the dynamic linker, a preloaded OpenMP library comes before the one that torch brings.
    """
    if sys.platform == "win32":
        return None
    for library in (ctypes.CDLL(None), ctypes.CDLL(torch._C.__file__)):
        if hasattr(library, "GOMP_parallel"):
            return library.GOMP_parallel
    return None


def _on_each_thread(task: Callable[[], object], count: int) -> None:
    """The caller comes last and outside the parallel region, at whose end LLVM's and Intel's
    OpenMP put its earlier mode back.
    """
    caller = threading.get_ident()

    def on_pool_thread(_: object) -> None:
        if threading.get_ident() != caller:
            task()

    if count > 1:
        if _parallel() is None:
            raise Unavailable("this torch's thread pool cannot be reached", "use one thread")
        _parallel()(_TASK(on_pool_thread), None, count, 0)
    task()


@contextmanager
def denormal_mode(flush: bool) -> Iterator[None]:
    before: dict[int, bool] = {}
    caller, count = threading.get_ident(), torch.get_num_threads()

    def enter() -> None:
        before[threading.get_ident()] = _is_flushing()
        torch.set_flush_denormal(flush)

    def leave() -> None:
        # A pool thread that started meanwhile inherited the mode from the caller.
        torch.set_flush_denormal(before.get(threading.get_ident(), before[caller]))

    _on_each_thread(enter, count)
    try:
        yield
    finally:
        _on_each_thread(leave, max(count, torch.get_num_threads()))


def flush_denormals() -> AbstractContextManager[None]:
    """Treat subnormal numbers as zero on this thread and on all that compute for it.

    Each thread gets its own earlier mode back on exit.
    """
    return denormal_mode(flush=True)


def require_flush() -> None:
    """Read the mode back from an operator that is large enough to use every thread."""
    bits = torch.ones(torch.get_num_threads() * 2**16, dtype=torch.int32)
    with flush_denormals():
        doubled = bits.view(torch.float32) * 2
    if doubled.view(torch.int32).any():
        raise Unavailable("this CPU or this torch does not flush on every thread")
