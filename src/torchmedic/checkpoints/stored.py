"""A tensor's place in a file, and its values a piece at a time."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Self

import numpy as np

from torchmedic.checkpoints.floats import FLOATS, KINDS, PARTS, Array, Float

PIECE_BYTES = 2**22

# A size and a stride in bytes.
_Dimension = tuple[int, int]
# These dtypes keep several elements in a byte, and their shapes count the elements.
_PER_BYTE = {"quint4x2": 2, "quint2x4": 4}


def item_bytes(dtype: str) -> int:
    """A dtype's name says how many bits it has. Those under 8, and bool, take a byte."""
    bits = re.search(r"\d+", dtype)
    return max(1, int(bits[0]) // 8) if bits else 1


@dataclass(frozen=True)
class Storage:
    """Bytes that tensors may share. `start` is in the archive's `member`, or else in the file."""

    start: int
    length: int
    member: str | None = None
    order: str = "<"
    # The bytes of a NumPy array within a pickle, which have no place of their own in the file.
    inline: bytes | None = None


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor. `offset` counts bytes into its storage. Without `strides`, it is contiguous."""

    dtype: str
    shape: tuple[int, ...]
    storage: Storage
    offset: int = 0
    strides: tuple[int, ...] | None = None
    name: str = ""
    # torch keeps the results of conj() and of its imag as flags on the unchanged values.
    conjugated: bool = False
    negated: bool = False

    def checked(self) -> Self:
        """Raises if what a file says of this tensor cannot be true."""
        numbers = (self.offset, *self.shape, *(self.strides or ()))
        if not all(isinstance(number, int) and 0 <= number < 2**63 for number in numbers):
            raise ValueError("a tensor has an impossible shape or position")
        elements = 1 + sum((size - 1) * stride for size, stride in self._steps)
        needed = elements * item_bytes(self.dtype) // _PER_BYTE.get(self.dtype, 1)
        if math.prod(self.shape) and self.offset + needed > self.storage.length:
            raise ValueError("a tensor lies outside its storage")
        return self

    @property
    def _steps(self) -> list[tuple[int, int]]:
        """Sizes with their strides in elements."""
        if self.strides is None:
            return [(math.prod(self.shape), 1)]
        return list(zip(self.shape, self.strides, strict=True))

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
        repeats = math.prod(size for size, stride in self._steps if stride == 0)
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
        unit, parts = self.format.unit(self.storage.order), 2 if self.dtype in PARTS else 1
        width = parts * unit.itemsize
        dimensions = [(size, stride * width) for size, stride in self._steps if stride]
        dimensions = sorted([*dimensions, (parts, unit.itemsize)], key=lambda d: -d[1])
        first = start + self.storage.start + self.offset
        for position, piece in _split(first, dimensions, unit.itemsize):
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
