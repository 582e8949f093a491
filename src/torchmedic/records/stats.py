"""Intervals and percentiles. SciPy is slow to import, so each function imports what it needs."""

import math
import statistics
from collections.abc import Sequence

from torchmedic.records import noise
from torchmedic.records.run import Comparison, Metric

Pairs = Sequence[tuple[float, float]]

# With fewer pairs, the middle half is too small to have a spread.
_FEWEST_TO_TRIM = 8
# Two wild pairs can give an interval whose ends overflow a float.
WIDEST_LOG = 50
_PERCENTILES = (50, 95, 99)
_SAMPLES_BEYOND_A_PERCENTILE = 2


def compare(
    baseline: str, candidate: str, pairs: Pairs, launches: int = 1, alpha: float = noise.ALPHA
) -> Comparison:
    """Compare paired total times: one pair per launch or, within one launch, per block.

    The interval is a t-interval on the log of the ratio of totals, with a jackknife error. For
    pairs of equal length that is the t-interval on their log ratios; for unequal ones it gives
    each pair the weight that it has in the total.
    """
    import numpy
    from scipy.special import stdtrit

    old, new = (math.fsum(side) for side in zip(*pairs, strict=True))
    speedup, freedom = old / new, len(pairs) - 1
    if not freedom:
        return Comparison(baseline, candidate, speedup, None, None, "inconclusive", launches)
    left_out = [math.log((old - a) / (new - b)) for a, b in pairs]
    error = float(numpy.std(left_out)) * math.sqrt(freedom)
    width = math.exp(min(float(stdtrit(freedom, 1 - alpha / 2)) * error, WIDEST_LOG))
    low, high = speedup / width, speedup * width
    return Comparison(baseline, candidate, speedup, low, high, noise.verdict(low, high), launches)


def estimate(baseline: str, candidate: str, blocks: Pairs, varying: bool) -> Comparison:
    """For a search: compare the blocks of one launch, in a way that needs few of them."""
    if not varying and len(blocks) >= _FEWEST_TO_TRIM:
        speedup, low, high = _trimmed_interval(blocks)
    else:
        timing = compare(baseline, candidate, blocks)
        times = [seconds for seconds, _ in blocks]
        if timing.low is None or timing.high is None or max(times) <= sum(times) / 2:
            return timing
        # One request that takes most of the time is one sample, whatever the small ones agree on.
        speedup = timing.speedup
        low = min(timing.low, speedup / noise.ONE_SAMPLE)
        high = max(timing.high, speedup * noise.ONE_SAMPLE)
    return Comparison(baseline, candidate, speedup, low, high, noise.verdict(low, high))


def _trimmed_interval(pairs: Pairs) -> tuple[float, float, float]:
    """The mean of the middle half of the ratios, and its interval, for pairs of equal work.

    A neighbour that comes and goes spoils some pairs and leaves the rest exact, so this needs
    far fewer of them. It also overlooks a cost that few calls pay, so it may only steer.
    """
    from scipy.stats.mstats import trimmed_mean_ci

    logs = [math.log(old / new) for old, new in pairs]
    low, high = trimmed_mean_ci(logs, limits=(0.25, 0.25), alpha=noise.ALPHA)
    return math.exp((low + high) / 2), math.exp(low), math.exp(high)


def latency_metrics(times: Sequence[float]) -> dict[str, Metric]:
    import numpy

    metrics = {"latency_mean": Metric(statistics.fmean(times), "s")}
    for percent in _PERCENTILES:
        if len(times) * (100 - percent) >= 100 * _SAMPLES_BEYOND_A_PERCENTILE:
            metrics[f"latency_p{percent}"] = Metric(float(numpy.percentile(times, percent)), "s")
    return metrics
