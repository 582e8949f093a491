"""What counts as noise, as better and as levelling off. Every such threshold is here."""

import itertools
import math
from collections.abc import Sequence

from torchmedic.core.units import MIB
from torchmedic.records.run import Comparison, Verdict

# Smaller differences in time come and go with a process's address layout, so they decide nothing.
MARGIN = 0.02
# The chance that a reported interval misses the truth.
ALPHA = 0.05
# A single pair of long calls may be off by this factor by chance.
ONE_SAMPLE = 1.12
# The search looks at its figures so often that a smaller gain than this may be luck.
BEYOND_LUCK = 1.3
# The slowdown that a saving of memory may cost under the goal `memory`. Under other goals, a
# slowdown this large is believed even where it is not told from noise.
TOLERATED_SLOWDOWN = 1.1

# Resident memory differs by a few MiB from launch to launch, and by a share of its growth.
MEMORY_NOISE = 6 * MIB
_GROWTH_NOISE = 0.1
# Where the goal is speed, a smaller saving is not worth a knob.
WORTHWHILE_SAVING = 20 * MIB
# The heap's own counters are exact, so far less counts there.
HEAP_NOISE = 2 * MIB
# A curve has levelled off if its last quarter adds less than this share of its growth.
_LATE_GROWTH = 0.05
# A shorter curve has no last quarter to speak of.
_SHORTEST_CURVE = 20

# An interval that is looked at again and again misses more often than ALPHA. So the looks share
# ALPHA out: the first gets this much, and each later one half of what the one before it got.
_FIRST_LOOK_ALPHA = 0.015
# Two launches give an interval too wide to exclude anything.
LEAST_LAUNCHES = 3
# The first look is after this many launches, and each later one after half as many again.
FIRST_LOOK = 5
_LOOK_SPACING = 1.5


def verdict(low: float, high: float) -> Verdict:
    if low > 1 + MARGIN:
        return "faster"
    if high < 1 - MARGIN:
        return "slower"
    return "same" if low >= 1 - MARGIN and high <= 1 + MARGIN else "inconclusive"


def may_be_faster(timing: Comparison) -> bool:
    """The estimate clears the margin, however wide its interval is."""
    return timing.speedup > 1 + MARGIN


def likely_faster(timing: Comparison) -> bool:
    """Enough to steer a search, which cannot wait for verdicts. The confirmation decides.

    The estimate clears the margin, and the inner half of its interval lies above 1.
    """
    if timing.low is None:
        return timing.speedup > ONE_SAMPLE
    return may_be_faster(timing) and math.sqrt(timing.speedup * timing.low) > 1


def costs_time(timing: Comparison) -> bool:
    return likely_faster(timing.reversed()) or timing.speedup < 1 / TOLERATED_SLOWDOWN


def memory_noise(growth: float) -> float:
    """The bytes by which the peak of a process with this growth may differ by chance."""
    return max(MEMORY_NOISE, _GROWTH_NOISE * growth)


def levels_off(curve: Sequence[int], initial: float) -> bool | None:
    """Whether the last quarter of the requests adds next to nothing to the highest mark."""
    if len(curve) < _SHORTEST_CURVE:
        return None
    marks = list(itertools.accumulate(curve, max))
    late = marks[-1] - marks[len(marks) * 3 // 4]
    return late <= max(HEAP_NOISE, _LATE_GROWTH * (marks[-1] - initial))


def _looks_until(launches: int) -> dict[int, float]:
    """The looks that are due up to this many launches, each with its part of ALPHA."""
    looks = {}
    due, alpha = FIRST_LOOK, _FIRST_LOOK_ALPHA
    while due <= launches:
        looks[due] = alpha
        due, alpha = int(due * _LOOK_SPACING), alpha / 2
    return looks


def look_alpha(launches: int) -> float | None:
    """The part of ALPHA for a look after this many launches, or None if no look is due."""
    return _looks_until(launches).get(launches)


def last_look_alpha(launches: int) -> float:
    """For the look after which the time is up.

    The clock picks that moment, and not the figures, so it may have all that earlier looks left.
    """
    return ALPHA - sum(_looks_until(launches - 1).values())


def launches_to_settle(timing: Comparison) -> int:
    """How many launches would likely give a verdict, if the estimate and the noise stay."""
    if timing.low is None or timing.launches < 2:
        return max(FIRST_LOOK, 2 * timing.launches)
    width = math.log(timing.speedup / timing.low)
    # An estimate right on the margin could never be settled, so plan for one a little off it.
    room = max(abs(math.log(timing.speedup / (1 + MARGIN))), MARGIN / 2)
    return max(2 * timing.launches, math.ceil(timing.launches * (width / room) ** 2))
