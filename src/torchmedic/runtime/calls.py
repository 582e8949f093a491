"""Counts a tuned model's calls, and says once why one fell back."""

import sys
import threading
import warnings
from collections import Counter
from dataclasses import dataclass
from types import FrameType
from typing import Any

_lock = threading.Lock()


@dataclass(frozen=True)
class Stats:
    """How many calls ran as the recipe says, how many fell back to plain torch, and why."""

    fast: int
    fallback: int
    reasons: dict[str, int]


class _ThreadState(threading.local):
    # Whether this thread is within a call of the model or of one of its modules.
    inside = False
    # Whether the code that is running must get contiguous tensors from the modules that it calls.
    contiguous = False
    fallback: str | None = None

    def __reduce__(self) -> Any:
        return type(self), ()


class Calls:
    def __init__(self) -> None:
        self.thread = _ThreadState()
        self._counts: Counter[str | None] = Counter()
        self._said: set[str] = set()
        self.warned_of_inputs = False
        # Why every call falls back, where a runtime could not be built.
        self.standing_reason: str | None = None

    def fall_back(self, reason: str, quietly: bool = False) -> None:
        """Note that the running call, or a part of it, goes to plain torch."""
        self.thread.fallback = reason
        if not quietly and reason not in self._said:
            self._said.add(reason)
            warn(f"a call ran on plain torch, because {reason}; torchmedic.stats() counts these")

    def count(self) -> None:
        """Count the call that has just ended on this thread."""
        with _lock:
            self._counts[self.thread.fallback] += 1

    def stats(self) -> Stats:
        with _lock:
            reasons = {reason: n for reason, n in self._counts.items() if reason is not None}
            return Stats(self._counts[None], sum(reasons.values()), reasons)


def warn(message: str) -> None:
    """Warn at the nearest line that is neither torch's nor ours."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "torch").split(".")[0] in (
        "torch",
        "torchmedic",
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"torchmedic: {message}", stacklevel=level)
