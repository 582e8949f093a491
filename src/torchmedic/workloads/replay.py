"""A shape log packed for workers, which read one request at a time and hold none."""

import functools
import hashlib
import math
import os
import struct
import tempfile
from bisect import bisect_right
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Shapes = Sequence[Sequence[int]]
SIZES = ("small", "odd", "typical", "large")


def pick(counts: Sequence[int], size: str) -> int:
    """The place of one of `SIZES` among requests with these rising counts of elements.

    The odd one has the fewest factors of two, so that padding and tiling meet a ragged size.
    """
    if size == "odd":
        larger = range(bisect_right(counts, counts[0]), len(counts))
        return min(larger, key=lambda place: counts[place] & -counts[place], default=0)
    return {"small": 0, "typical": len(counts) // 2, "large": len(counts) - 1}[size]


def elements(shapes: Shapes) -> int:
    return sum(math.prod(shape) for shape in shapes)


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    """Removed when this process exits."""
    return tempfile.TemporaryDirectory(prefix="torchmedic-")


def pack(columns: Sequence[Sequence[Any]]) -> str:
    """Write one record for each of `SIZES`, then the requests, and give the file's path.

    `columns` has a NumPy array for each dimension of each input, with its size in each request.
    """
    import numpy as np

    table = np.stack([column for dims in columns for column in dims], axis=1).astype("<i8")
    counts = np.asarray(sum(math.prod(dims) for dims in columns))
    order = np.argsort(counts, kind="stable")
    rising = counts[order].tolist()
    probes = table[[order[pick(rising, size)] for size in SIZES]]
    data = probes.tobytes() + table.tobytes()
    path = Path(_folder().name, f"{hashlib.sha256(data).hexdigest()[:16]}.shapes")
    path.write_bytes(data)
    return str(path)


class Packed:
    """Read with pread, since the pages of a mapped file would count as the model's growth."""

    def __init__(self, path: str, ranks: Sequence[int]) -> None:
        self.path, self.ranks = path, ranks
        self._record = struct.Struct(f"<{sum(ranks)}q")
        self._length = Path(path).stat().st_size // self._record.size - len(SIZES)

    def request(self, index: int) -> Shapes:
        return self._read(len(SIZES) + index % self._length)

    def probe(self, size: str) -> Shapes:
        return self._read(SIZES.index(size))

    def _read(self, place: int) -> Shapes:
        with Path(self.path).open("rb", buffering=0) as file:
            data = os.pread(file.fileno(), self._record.size, place * self._record.size)
        sizes = iter(self._record.unpack(data))
        return [[next(sizes) for _ in range(rank)] for rank in self.ranks]


class Listed:
    """A short log that a study or a built-in target holds in memory."""

    def __init__(self, log: Sequence[Shapes]) -> None:
        self.log, self._ordered = log, sorted(log, key=elements)
        self._counts = [elements(shapes) for shapes in self._ordered]

    def request(self, index: int) -> Shapes:
        return self.log[index % len(self.log)]

    def probe(self, size: str) -> Shapes:
        return self._ordered[pick(self._counts, size)]
