"""The exact peak of the heap while something runs. It needs no torch."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from torchmedic.core.malloc import tensors_bypass_malloc

T = TypeVar("T")


def heap_peak(work: Callable[[], T]) -> tuple[T, int | None]:
    """What `work` gives, and the most bytes that it held at once; None if memray cannot tell."""
    if "torch" in sys.modules and tensors_bypass_malloc():
        return work(), None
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
