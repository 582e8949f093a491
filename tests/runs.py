"""Runs with known figures, for the tests of reports."""

import statistics

from torchmedic.core.units import MIB
from torchmedic.records.run import Comparison, Metric, Result, Run

MACHINE = {"host": "a", "cpu": "Some CPU", "torch": "2.13.0", "environment": {}}


def timed(id, launches, knobs=None, workload="net", peak=500, growth=20, **samples):
    """A result from each launch's latencies, with memory in MiB."""
    times = [time for launch in launches for time in launch]
    metrics = {
        "latency_mean": Metric(statistics.fmean(times), "s"),
        "rss_peak": Metric(peak * MIB, "B"),
        "rss_growth": Metric(growth * MIB, "B"),
    }
    samples |= {"latency": times, "blocks": [[sum(launch)] for launch in launches]}
    return Result(id, workload, {}, knobs or {}, metrics=metrics, samples=samples)


def run_of(*results, command="trial", **fields):
    """Each result is compared with the first."""
    first = results[0].value("latency_mean")
    comparisons = [
        Comparison(results[0].id, result.id, speedup, 0.9 * speedup, 1.1 * speedup, "faster", 5)
        for result in results[1:]
        if result.value("latency_mean")
        for speedup in [first / result.value("latency_mean")]
    ]
    fields = {"complete": True, "machine": dict(MACHINE), "comparisons": comparisons} | fields
    return Run(command, results=list(results), **fields)
