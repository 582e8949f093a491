"""Whether a command printed the same under a recipe. The text itself is never kept."""

import itertools
import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

_NUMBER = re.compile(rb"[-+]?(?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?")


def compare(before: Sequence[Path], after: Sequence[Path]) -> dict[str, Any]:
    """Compare the standard output of several runs, line by line.

    Of all `lines`, the `unsteady` ones differ among the runs without the recipe too, as a printed
    time does. They say nothing about the recipe. Of the others, `different` counts those that
    differ in some run under it, and `first` is the first of them. `largest` is the largest
    difference of a number, if nothing but numbers with a decimal point differ.
    """
    lines = unsteady = different = 0
    first: int | None = None
    largest: float | None = 0.0
    with ExitStack() as stack:
        files = [stack.enter_context(path.open("rb")) for path in (*before, *after)]
        for lines, versions in enumerate(itertools.zip_longest(*files, fillvalue=b""), start=1):
            original, *others = versions[: len(before)]
            if any(other != original for other in others):
                unsteady += 1
            elif changed := set(versions[len(before) :]) - {original}:
                different, first = different + 1, first or lines
                for line in changed:
                    gap = _numeric_gap(original, line)
                    largest = None if gap is None or largest is None else max(largest, gap)
    found = {"lines": lines, "unsteady": unsteady, "different": different}
    return found | {"first": first, "largest": largest if different else None}


def _numeric_gap(one: bytes, other: bytes) -> float | None:
    """Columns of numbers are padded to their width, so spaces do not count."""
    if _NUMBER.sub(b"#", one).replace(b" ", b"") != _NUMBER.sub(b"#", other).replace(b" ", b""):
        return None
    pairs = zip(_NUMBER.findall(one), _NUMBER.findall(other), strict=False)
    return max((abs(float(a) - float(b)) for a, b in pairs), default=0.0)
