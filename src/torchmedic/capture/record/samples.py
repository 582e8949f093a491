"""Chooses the calls that are saved whole: an even sample of them, and the extremes in size."""

import os
import random
import time
from pathlib import Path

from torchmedic.core.files import file_sizes
from torchmedic.core.units import GIB
from torchmedic.records.recording import LIMIT_VARIABLE, MOST_BYTES, MOST_CALLS, Sample

# For the calls of all of the program's processes together, which also get at most half of the
# recording's limit. A call has two files.
_FOLDER_FILES, _FOLDER_BYTES = 16_000, 2 * GIB
# Past that a model may still save this many, since the costliest may be the last to be called.
_FEWEST_CALLS = 32
_RECOUNT_SECONDS = 1.0
# Saving calls may take this many seconds, and beyond that this share of the program's time. The
# fewest calls and the extremes matter most, and may take longer.
_FREE_SECONDS, _TIME_SHARE, _EXTRA_SECONDS = 0.1, 0.03, 1.0


class Room:
    """What the recording may still take, as far as a count from a moment ago can tell."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._limit = folder, int(os.environ[LIMIT_VARIABLE])
        self._counted, self._takes_calls = -_RECOUNT_SECONDS, True
        self.bytes = self._limit

    def recount(self) -> None:
        self._counted, sizes = time.monotonic(), file_sizes(self._folder)
        calls = [size for name, size in sizes.items() if not name.endswith(".model")]
        most = min(_FOLDER_BYTES, self._limit // 2)
        self._takes_calls = len(calls) < _FOLDER_FILES and sum(calls) < most
        self.bytes = self._limit - sum(sizes.values())

    def takes_call_of(self, reservoir: "Reservoir") -> bool:
        if time.monotonic() - self._counted > _RECOUNT_SECONDS:
            self.recount()
        return self._takes_calls or reservoir.saved < _FEWEST_CALLS


class Reservoir:
    """Reservoir sampling, whose capacity is what fits in `MOST_CALLS` and `MOST_BYTES`."""

    def __init__(self) -> None:
        self._random = random.Random(0)
        self._born = time.monotonic()
        self._seen = self.saved = 0
        self._even: list[Sample] = []
        self._bytes = 0
        # The first call, the smallest and the largest, each with its number of elements.
        self._pinned: dict[str, tuple[int, Sample]] = {}
        # What the sample has cost the program so far.
        self.seconds = 0.0

    def roles(self, elements: int) -> list[str]:
        """What a call of this size would be kept as. Each call must be offered once."""
        self._seen += 1
        allowance = _FREE_SECONDS + _TIME_SHARE * (time.monotonic() - self._born)
        if self.seconds > allowance + _EXTRA_SECONDS:
            return []
        if not self._pinned:
            return ["first", "smallest", "largest", "even"]
        roles = []
        if elements < self._pinned["smallest"][0]:
            roles.append("smallest")
        if elements > self._pinned["largest"][0]:
            roles.append("largest")
        drawn = not self._is_full() or self._random.randrange(self._seen) < len(self._even)
        if drawn and (self.seconds < allowance or self.saved < _FEWEST_CALLS):
            roles.append("even")
        return roles

    def _is_full(self) -> bool:
        return len(self._even) >= MOST_CALLS or self._bytes >= MOST_BYTES

    def keep(self, sample: Sample, elements: int, roles: list[str]) -> None:
        self.saved += 1
        displaced = []
        for role in roles:
            if role == "even":
                while self._is_full():
                    displaced.append(self._even.pop(self._random.randrange(len(self._even))))
                    self._bytes -= displaced[-1].size
                self._even.append(sample)
                self._bytes += sample.size
            else:
                if role in self._pinned:
                    displaced.append(self._pinned[role][1])
                self._pinned[role] = elements, sample
        pinned = [kept for _, kept in self._pinned.values()]
        for old in displaced:
            if all(old is not kept for kept in (*pinned, *self._even)):
                Path(old.arguments).unlink(missing_ok=True)
                Path(old.output).unlink(missing_ok=True)
