"""Subnormal, NaN and infinite values by their bits, which no flush-to-zero mode can hide."""

from dataclasses import dataclass
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

KINDS: Final = ("subnormal", "nan", "infinite")
Array = NDArray[Any]


@dataclass(frozen=True)
class Float:
    """A format, by its size in bytes and its patterns with the sign bit clear."""

    size: int
    smallest_normal: int
    # Every pattern above infinity is a NaN. A format without infinity lists its NaNs.
    infinity: int | None = None
    nans: tuple[int, ...] = ()

    def unit(self, order: str) -> np.dtype[Any]:
        return np.dtype(f"{order}u{self.size}")

    def masks(self, bits: Array) -> tuple[Array, Array, Array]:
        """In the order of `KINDS`."""
        magnitude = bits & (2 ** (8 * self.size - 1) - 1)
        subnormal = (magnitude != 0) & (magnitude < self.smallest_normal)
        if self.infinity is None:
            return subnormal, np.isin(bits, self.nans), np.zeros(0, bool)
        return subnormal, magnitude > self.infinity, magnitude == self.infinity

    def flush(self, bits: Array) -> None:
        bits[self.masks(bits)[0]] = 0


class _Nibbles(Float):
    """Two e2m1 values in a byte. Their one subnormal is a half, and all are finite."""

    def masks(self, bits: Array) -> tuple[Array, Array, Array]:
        subnormal = np.stack([bits & 0x07 == 0x01, bits & 0x70 == 0x10])
        return subnormal, np.zeros(0, bool), np.zeros(0, bool)

    def flush(self, bits: Array) -> None:
        low, high = self.masks(bits)[0]
        bits[low] &= 0xF0
        bits[high] &= 0x0F


class _LongDouble(Float):
    """Its layout depends on the platform, so NumPy reads it. Flush modes do not reach it."""

    def unit(self, order: str) -> np.dtype[Any]:
        return np.dtype(f"{order}g")

    def masks(self, bits: Array) -> tuple[Array, Array, Array]:
        small = np.abs(bits) < np.finfo(np.longdouble).smallest_normal
        return small & (bits != 0), np.isnan(bits), np.isinf(bits)


FLOATS = {
    "float64": Float(8, 1 << 52, 0x7FF << 52),
    "float32": Float(4, 1 << 23, 0xFF << 23),
    "bfloat16": Float(2, 1 << 7, 0xFF << 7),
    "float16": Float(2, 1 << 10, 0x1F << 10),
    "float8_e5m2": Float(1, 1 << 2, 0x1F << 2),
    "float8_e4m3fn": Float(1, 1 << 3, nans=(0x7F, 0xFF)),
    "float8_e5m2fnuz": Float(1, 1 << 2, nans=(0x80,)),
    "float8_e4m3fnuz": Float(1, 1 << 3, nans=(0x80,)),
    "float8_e8m0fnu": Float(1, 0, nans=(0xFF,)),
    "float4_e2m1fn_x2": _Nibbles(1, 1),
    "float128": _LongDouble(16, 0),
}
# A complex value is two of these, and each is counted.
PARTS = {f"complex{2 * bits}": f"float{bits}" for bits in (16, 32, 64, 128)}
# Their subnormals are normal numbers in float32, which a CPU computes them in.
NARROW = ("float16", "complex32", "float8", "float4")
