"""Uncertainty for results that were not interleaved: one alone, or two from different runs."""

import bisect
import itertools
import math
import statistics
import warnings
from dataclasses import dataclass, replace

from torchmedic.records import noise, stats
from torchmedic.records.run import Metric, Result

_BATCHES = 5


@dataclass(frozen=True)
class Ratio:
    """The new figure over the old, with its 95% interval where the samples give one."""

    old: float
    new: float
    low: float | None = None
    high: float | None = None
    # Whether the interval takes in how processes differ from launch to launch.
    launched: bool = False
    # Whether both figures are known to be of the same requests.
    alike: bool = True


def varies(result: Result) -> bool:
    return len(set(result.samples.get("elements", ()))) > 1


def launched(result: Result) -> bool:
    return len(result.samples.get("blocks", ())) >= noise.LEAST_LAUNCHES


def _batches(result: Result, count: int | None = None) -> list[range]:
    """The first `count` samples by launch, or else in equal runs, since neighbours share noise."""
    times = result.samples.get("latency", [])
    count = len(times) if count is None else count
    cuts = [count * part // _BATCHES for part in range(_BATCHES + 1)]
    if times and launched(result):
        # Samples may be thinned, so a launch's end is found by its share of the time.
        ends = list(itertools.accumulate(map(sum, result.samples["blocks"])))
        middles = [t - own / 2 for t, own in zip(itertools.accumulate(times), times, strict=True)]
        scale = sum(times) / ends[-1]
        cuts = [0, *(min(count, bisect.bisect(middles, end * scale)) for end in ends)]
    return [range(start, end) for start, end in itertools.pairwise(cuts) if start < end]


def _log_means(result: Result) -> list[float]:
    """The log of each batch's mean latency."""
    times = result.samples.get("latency", [])
    return [math.log(statistics.fmean(times[i] for i in batch)) for batch in _batches(result)]


def _width(first: list[float], second: list[float] | None = None) -> float:
    """The factor from an estimate to either end of its interval: Welch's, for two samples."""
    from scipy.stats import ttest_1samp, ttest_ind  # slow to import

    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of equal samples
        test = ttest_ind(first, second, equal_var=False) if second else ttest_1samp(first, 0)
        low, high = test.confidence_interval(1 - noise.ALPHA)
    return 1.0 if math.isnan(high) else math.exp(min((high - low) / 2, stats.WIDEST_LOG))


def mean_margin(result: Result) -> float | None:
    """Half the width of the mean latency's 95% interval, in seconds."""
    mean, logs = result.value("latency_mean"), _log_means(result)
    if not mean or varies(result) or len(logs) < 2:
        return None
    width = _width(logs)
    return mean * (width - 1 / width) / 2


def latency_ratio(old: Result, new: Result, metric: str) -> Ratio:
    before, after = old.metrics[metric].value, new.metrics[metric].value
    if varies(old) or varies(new):
        return _on_shared_requests(old, new) or Ratio(before, after, alike=False)
    first, second = _log_means(old), _log_means(new)
    if len(first) < 2 or len(second) < 2:
        return Ratio(before, after)
    ratio, width = after / before, _width(first, second)
    return Ratio(before, after, ratio / width, ratio * width, launched(old) and launched(new))


def serving_ratio(old: Result, new: Result) -> Ratio:
    """Of the time between answers from all workers together, which is 1 over the throughput."""

    def paced(result: Result) -> Result:
        each = [seconds / count for seconds, count in result.samples.get("windows", [])]
        pace = Metric(1 / result.metrics["throughput"].value, "s")
        return replace(result, metrics={"pace": pace}, samples={"latency": each})

    return latency_ratio(paced(old), paced(new), "pace")


def _on_shared_requests(old: Result, new: Result) -> Ratio | None:
    """A run that got further met other sizes, so the two means are not of the same work."""
    sizes = list(zip(*(side.samples.get("elements", ()) for side in (old, new)), strict=False))
    if not sizes or any(a != b for a, b in sizes):
        return None
    shorter = min(old, new, key=lambda side: len(side.samples["elements"]))
    pairs = [
        (
            sum(new.samples["latency"][i] for i in batch),
            sum(old.samples["latency"][i] for i in batch),
        )
        for batch in _batches(shorter, len(sizes))
    ]
    timing = stats.compare(new.id, old.id, pairs)
    after, before = (sum(side) / len(sizes) for side in zip(*pairs, strict=True))
    return Ratio(before, after, timing.low, timing.high, launched(old) and launched(new))
