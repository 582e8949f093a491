"""Times and sizes, as people type and read them."""

import math
import re
import unicodedata
from collections.abc import Mapping

from torchmedic.core.errors import TorchmedicError

KIB, MIB, GIB = 2**10, 2**20, 2**30

_SECONDS = {"": 1, "ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
# A bare K, M or G is binary, as it is for Docker and ulimit.
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in [("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000)]
}
_TYPOGRAPHY = str.maketrans(
    "×\u2715\u201c\u201d\u2018\u2019", "xx\"\"''", "\u200b\u200e\u200f\u2060\ufeff"
)


def plain(text: str) -> str:
    """Without what word processors put in: wide digits, odd spaces, curly quotes, a times sign."""
    return text if text.isascii() else unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY)


def _parse(value: str | float, units: Mapping[str, float], flag: str, like: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([a-z]*)", str(value).strip().lower())
    if not match or match[2] not in units or not 0 < float(match[1]) < math.inf:
        raise TorchmedicError(
            f"{flag} {value!r} is not a positive amount with a known unit", f"write it like {like}"
        )
    return float(match[1]) * units[match[2]]


def parse_time(value: str | float, flag: str) -> float:
    return _parse(value, _SECONDS, flag, "90, 90s or 5m")


def parse_size(value: str | float, flag: str) -> int:
    return math.ceil(_parse(value, _BYTES, flag, "512MiB or 2GiB"))


def digits(value: float) -> str:
    """Three significant digits, with no exponent."""
    if value == 0:
        return "0"
    return f"{value:.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def format_time(seconds: float) -> str:
    for unit, scale in [("s", 1.0), ("ms", 1e-3)]:
        if abs(seconds) >= scale:
            return f"{digits(seconds / scale)} {unit}"
    return f"{digits(seconds * 1e6)} us"


def format_size(size: float) -> str:
    for unit, scale in [("GiB", GIB), ("MiB", MIB), ("KiB", KIB)]:
        if abs(size) >= scale:
            return f"{digits(size / scale)} {unit}"
    return f"{size:.0f} B"


def format_duration(seconds: float) -> str:
    """A wait, as roughly as it can be foreseen."""
    return f"{max(1, round(seconds))} s" if seconds < 90 else f"{round(seconds / 60)} min"
