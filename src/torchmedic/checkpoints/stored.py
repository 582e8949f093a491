"""A tensor's place in a file, and its values a piece at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np

from torchmedic.checkpoints.floats import FLOATS, KINDS, PARTS, Array, Float

PIECE_BYTES = 2**22

# A size and a stride in bytes.
_Dimension = tuple[int, int]


@dataclass(frozen=True)
class Stored:
    """`offset` counts bytes from the start of the archive's `member`, or else of the file.

    `steps` gives each dimension's size and its stride in elements, unless the values are dense.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    member: str | None = None
    steps: tuple[tuple[int, int], ...] | None = None
    order: str = "<"

    @property
    def format(self) -> Float | None:
        return FLOATS.get(PARTS.get(self.dtype, self.dtype))

    @property
    def values(self) -> int:
        return math.prod(self.shape) * (2 if self.dtype in (*PARTS, "float4_e2m1fn_x2") else 1)

    def count(self, file: IO[bytes], start: int = 0) -> dict[str, int]:
        """How many values of each kind it holds. Its member begins at `start` in `file`."""
        assert self.format
        counts = dict.fromkeys(KINDS, 0)
        repeats = math.prod(size for size, stride in self.steps or () if stride == 0)
        for _, _, bits in self._pieces(file, start):
            for kind, mask in zip(KINDS, self.format.masks(bits), strict=True):
                counts[kind] += repeats * int(np.count_nonzero(mask))
        return counts

    def flush(self, file: IO[bytes], start: int = 0) -> None:
        assert self.format
        for position, raw, bits in self._pieces(file, start):
            self.format.flush(bits)
            file.seek(position)
            file.write(raw)

    def _pieces(self, file: IO[bytes], start: int) -> Iterator[tuple[int, bytearray, Array]]:
        assert self.format
        if not self.values:
            return
        unit, parts = self.format.unit(self.order), 2 if self.dtype in PARTS else 1
        steps = self.steps or [(math.prod(self.shape), 1)]
        dimensions = [(size, stride * parts * unit.itemsize) for size, stride in steps if stride]
        dimensions = sorted([*dimensions, (parts, unit.itemsize)], key=lambda d: -d[1])
        for position, piece in _split(start + self.offset, dimensions, unit.itemsize):
            file.seek(position)
            span = _span(piece, unit.itemsize)
            raw = bytearray(file.read(span))
            if len(raw) < span:
                raise EOFError(f"it ends within {self.name!r}")
            shape, strides = zip(*piece, strict=True)
            yield position, raw, np.ndarray(shape, unit, raw, strides=strides)


def _span(dimensions: list[_Dimension], unit: int) -> int:
    return unit + sum((size - 1) * stride for size, stride in dimensions)


def _split(
    position: int, dimensions: list[_Dimension], unit: int
) -> Iterator[tuple[int, list[_Dimension]]]:
    """Halve the outermost dimension until a piece is small."""
    sizes = [size for size, _ in dimensions]
    if max(_span(dimensions, unit), math.prod(sizes) * unit) <= PIECE_BYTES:
        yield position, dimensions
        return
    (size, stride), *inner = [dimension for dimension in dimensions if dimension[0] > 1]
    half = size // 2
    yield from _split(position, [(half, stride), *inner], unit)
    yield from _split(position + half * stride, [(size - half, stride), *inner], unit)
