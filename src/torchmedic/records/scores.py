"""The score that a user asks of a lossy recipe, and what a set of samples says about it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torchmedic.records import noise

# With fewer samples their spread is unknown, and so is the interval. A sample with many tokens or
# pixels says more than one with a single score.
_FEWEST_SAMPLES, _FEWEST_SAMPLES_OF_A_SHARE = 20, 10
# Each try at a count that would be enough is this much larger, up to this many times the samples.
_GROWTH, _MOST_GROWTH = 1.05, 1e6


class _Default(float):
    """A float that can be told from the same number typed by the user."""


DEFAULT_TOLERANCE: float = _Default(2e-2)


def is_default_tolerance(tolerance: float) -> bool:
    return isinstance(tolerance, _Default)


@dataclass(frozen=True)
class MinScore:
    """`--metric` and `--min-score`."""

    metric: str
    value: float


@dataclass(frozen=True)
class Sample:
    """One text or image of a call. Its score is a mean over `count` tokens or pixels, or one.

    The count is 0 where there was nothing to compare.
    """

    score: float
    count: int = 1


class Place(NamedTuple):
    """Which of the user's requests holds a sample, and where in its batch."""

    request: int
    row: int


@dataclass(frozen=True)
class Score:
    """A mean with its 95% interval. `low` and `high` are None for a single sample."""

    mean: float
    low: float | None
    high: float | None
    standard_error: float
    samples: int
    # The tokens or pixels in those samples, where a sample has several. Else it equals `samples`.
    count: int
    worst: float
    worst_request: int
    worst_row: int
    # Set where there are too few to settle it: the count that would, at this mean and spread.
    needed: int | None

    def shows(self, least: float) -> bool:
        """Whether the samples are enough, and their whole interval reaches `least`."""
        return self.needed is None and self.low is not None and self.low >= least


def summarise(samples: Mapping[Place, Sample], is_share: bool, least: float | None) -> Score:
    """`is_share` says that a score is the share of hits. `least` is the score to be shown.

    The tokens of one text succeed and fail together, so the error comes from how samples differ.
    """
    counted = {place: sample for place, sample in samples.items() if sample.count}
    size, count = len(counted), sum(sample.count for sample in counted.values())
    mean = math.fsum(sample.score * sample.count for sample in counted.values()) / count
    squares = math.fsum(((s.score - mean) * s.count) ** 2 for s in counted.values())
    error = math.sqrt(squares * size / (size - 1)) / count if size > 1 else 0.0

    def interval(times: float) -> tuple[float, float]:
        """For that many times the samples."""
        return _interval(mean, error / math.sqrt(times), size * times, count * times, is_share)

    low, high = interval(1) if size > 1 else (None, None)
    times = max(1.0, (_FEWEST_SAMPLES_OF_A_SHARE if count > size else _FEWEST_SAMPLES) / size)
    while least is not None and interval(times)[0] < least < mean and times < _MOST_GROWTH:
        times *= _GROWTH
    needed = math.ceil(round(times * count, 6)) if times > 1 else None
    worst = min(counted, key=lambda place: counted[place].score)
    return Score(mean, low, high, error, size, count, counted[worst].score, *worst, needed)


def _interval(
    mean: float, error: float, size: float, count: float, is_share: bool
) -> tuple[float, float]:
    from scipy.special import stdtrit

    quantile = float(stdtrit(size - 1, 1 - noise.ALPHA / 2))
    if not is_share:
        return mean - quantile * error, mean + quantile * error
    # As many independent trials would have this error. With no spread, a sample is one.
    trials = min(count, mean * (1 - mean) / error**2) if error else size
    return _wilson_interval(mean, trials, quantile)


def _wilson_interval(share: float, trials: float, quantile: float) -> tuple[float, float]:
    """Unlike the plain interval, it has a width even where every trial was a hit."""
    pull = quantile**2 / trials
    centre = (share + pull / 2) / (1 + pull)
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    # Rounded, so that an end which is 0 or 1 comes out as exactly that.
    return round(centre - half, 12), round(centre + half, 12)


def format_score(value: float) -> str:
    """With two digits of what it lacks of 1, and rounded down, so that no miss reads as a hit."""
    if not 0 < value < 1:
        return f"{value:.4g}"
    places = min(8, max(3, 1 - math.floor(math.log10(1 - value))))
    # The small addition keeps 0.997, which floats hold as 0.99699..., from losing a digit.
    return f"{math.floor(value * 10**places + 1e-6) / 10**places:.{places}f}"
