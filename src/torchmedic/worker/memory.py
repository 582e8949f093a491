"""This process's resident memory, and the part of its heap that is live."""

import functools
import gc
import re
import resource
from contextlib import suppress
from pathlib import Path

from torchmedic.core import malloc
from torchmedic.core.heap import trim_heap
from torchmedic.records.protocol.measure import ReadMemory
from torchmedic.worker.handlers import handles
from torchmedic.worker.state import State


def _status(field: str) -> int:
    try:
        match = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    except OSError:
        match = None
    # Only a last resort (macOS, in bytes), since a child inherits its parent's ru_maxrss.
    return int(match[1]) * 1024 if match else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def resident() -> int:
    return _status("VmRSS")


def peak() -> int:
    return _status("VmHWM")


@functools.cache
def _glibc_counts_tensors() -> bool:
    return malloc.tensor_allocator() == "glibc" and malloc.counts_past_4_gib()


def live() -> int | None:
    """The bytes that glibc has handed out and not got back; None if tensors are not among them."""
    return malloc.glibc_live_bytes() if _glibc_counts_tensors() else None


def begin(state: State) -> None:
    """Set the mark that growth is measured from.

    What set-up freed is first given back: requests would reuse it, and seem to need less.
    """
    _glibc_counts_tensors()  # It allocates, so it comes before the mark.
    gc.collect()
    trim_heap()
    state.memory = {"setup": peak(), "initial": resident(), "live": live() or 0}
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.


@handles(ReadMemory)
def read(state: State) -> dict[str, int]:
    initial, end, heap = state.memory["initial"], resident(), live()
    highest = max(peak(), initial, end)
    sizes = {
        "rss_initial": initial,
        "rss_peak": highest,
        "rss_end": end,
        "rss_growth": highest - initial,
        "rss_setup_peak": state.memory["setup"],
    }
    return sizes if heap is None else sizes | {"live_growth": heap - state.memory["live"]}
