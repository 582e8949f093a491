"""Uncertainty for results that were not interleaved: one alone, or two from different runs."""

import bisect
import itertools
import math
import statistics
from dataclasses import dataclass, replace

from torchmedic.core import stats
from torchmedic.core.records import Metric, Result

# Two launches give an interval too wide to exclude anything.
_LEAST_LAUNCHES = 3
_STRETCHES = 5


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
    return len(result.samples.get("blocks", ())) >= _LEAST_LAUNCHES


def _batches(result: Result, count: int | None = None) -> list[range]:
    """The first `count` samples by launch, or else in stretches, since neighbours share noise."""
    times = result.samples.get("latency", [])
    count = len(times) if count is None else count
    cuts = [count * part // _STRETCHES for part in range(_STRETCHES + 1)]
    if times and launched(result):
        # Samples may be thinned, so a launch's end is found by its share of the time.
        ends = list(itertools.accumulate(map(sum, result.samples["blocks"])))
        middles = [t - own / 2 for t, own in zip(itertools.accumulate(times), times, strict=True)]
        scale = sum(times) / ends[-1]
        cuts = [0, *(min(count, bisect.bisect(middles, end * scale)) for end in ends)]
    return [range(start, end) for start, end in itertools.pairwise(cuts) if start < end]


def _variance(result: Result) -> tuple[float, int] | None:
    """Of the log of the mean latency, with its degrees of freedom."""
    times = result.samples.get("latency", [])
    logs = [math.log(statistics.fmean(times[i] for i in batch)) for batch in _batches(result)]
    return (statistics.variance(logs) / len(logs), len(logs) - 1) if logs[1:] else None


def _width(*parts: tuple[float, int]) -> float:
    """The factor from an estimate to either end of Welch's interval."""
    total = sum(variance for variance, _ in parts)
    if total < 1e-24:
        return 1.0
    freedom = total**2 / sum(variance**2 / degrees for variance, degrees in parts)
    return stats.t_width(math.sqrt(total), freedom)


def mean_margin(result: Result) -> float | None:
    """Half the width of the mean latency's 95% interval, in seconds."""
    mean, variance = result.value("latency_mean"), None if varies(result) else _variance(result)
    return mean * (_width(variance) - 1 / _width(variance)) / 2 if mean and variance else None


def latency_ratio(old: Result, new: Result, metric: str) -> Ratio:
    before, after = old.metrics[metric].value, new.metrics[metric].value
    if varies(old) or varies(new):
        return _on_shared_requests(old, new) or Ratio(before, after, alike=False)
    first, second = _variance(old), _variance(new)
    if not first or not second:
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
