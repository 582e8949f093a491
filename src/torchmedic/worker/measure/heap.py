"""The exact peak of the heap while something runs. It needs no torch."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def heap_peak(work: Callable[[], T]) -> tuple[T, int | None]:
    """What `work` gives, and the most bytes that it held at once; None without memray."""
    try:
        import memray
    except ImportError:
        return work(), None
    with tempfile.TemporaryDirectory(prefix="torchmedic-") as folder:
        path = Path(folder) / "heap"
        with memray.Tracker(path):
            result = work()
        with memray.FileReader(path) as reader:
            peak = int(reader.metadata.peak_memory)
    return result, peak
