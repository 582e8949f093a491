"""Intervals, verdicts and percentiles."""

import math
import statistics
from collections.abc import Sequence

from torchmedic.core.records import Comparison, Metric, Verdict

# Smaller differences come and go with a process's address layout, so they decide nothing.
MARGIN = 0.02


def t_width(error: float, freedom: float) -> float:
    """The factor that a ratio's 95% interval reaches each way, from the error of its log."""
    from scipy.special import stdtrit  # slow to import

    return math.exp(min(float(stdtrit(freedom, 0.975)) * error, 50))


def compare(
    baseline: str, candidate: str, pairs: Sequence[tuple[float, float]], launches: int = 1
) -> Comparison:
    """Compare paired total times: one pair per launch or, within one launch, per block.

    The interval is a t-interval on the log of the ratio of totals, with a jackknife error. For
    pairs of equal length that is the t-interval on their log ratios; for unequal ones it gives
    each pair the weight that it has in the total.
    """
    old, new = (math.fsum(side) for side in zip(*pairs, strict=True))
    speedup, n = old / new, len(pairs)
    if n < 2:
        return Comparison(baseline, candidate, speedup, None, None, "inconclusive", launches)
    left_out = [math.log((old - a) / (new - b)) for a, b in pairs]
    error = statistics.pstdev(left_out) * math.sqrt(n - 1)
    width = t_width(error, n - 1)
    low, high = speedup / width, speedup * width
    return Comparison(baseline, candidate, speedup, low, high, verdict(low, high), launches)


def compare_trimmed(
    baseline: str, candidate: str, pairs: Sequence[tuple[float, float]]
) -> Comparison:
    """Yuen's interval on the middle half of the log ratios, for pairs of equal work.

    A neighbour that comes and goes spoils some pairs and leaves the rest exact, so this needs
    far fewer of them. It also overlooks a cost that few calls pay, so it may only steer.
    """
    n, cut = len(pairs), len(pairs) // 4
    if n < 8:
        return compare(baseline, candidate, pairs)
    middle = sorted(math.log(a / b) for a, b in pairs)[cut:-cut]
    spread = statistics.stdev([middle[0]] * cut + middle + [middle[-1]] * cut)
    error = spread * math.sqrt((n - 1) / (len(middle) - 1) / len(middle))
    speedup = math.exp(statistics.fmean(middle))
    width = t_width(error, len(middle) - 1)
    low, high = speedup / width, speedup * width
    return Comparison(baseline, candidate, speedup, low, high, verdict(low, high), 1)


def verdict(low: float, high: float) -> Verdict:
    if low > 1 + MARGIN:
        return "faster"
    if high < 1 - MARGIN:
        return "slower"
    return "same" if low >= 1 - MARGIN and high <= 1 + MARGIN else "inconclusive"


def percentile(values: Sequence[float], percent: int) -> float:
    """With linear interpolation, as NumPy's default has it."""
    if len(values) == 1:
        return values[0]
    return statistics.quantiles(values, n=100, method="inclusive")[percent - 1]


def latency_metrics(times: Sequence[float]) -> dict[str, Metric]:
    """The mean, and each percentile that has at least two samples beyond it."""
    metrics = {"latency_mean": Metric(statistics.fmean(times), "s")}
    for percent in (50, 95, 99):
        if len(times) * (100 - percent) >= 200:
            metrics[f"latency_p{percent}"] = Metric(percentile(times, percent), "s")
    return metrics
