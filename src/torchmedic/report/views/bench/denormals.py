"""The denormals study."""

from torchmedic.catalog.studies.denormals import SUBNORMAL
from torchmedic.core.units import format_time
from torchmedic.records.run import Run
from torchmedic.report.view import Block
from torchmedic.report.views.bench.rows import COMPARED, VARIANT, Row, detail, metric, table

# Where a CPU has the penalty it is many times the work itself, so less than this is none.
_PENALTY = 1.25


def _conclusion(rows: list[Row]) -> str:
    flushed = [
        (row, row.comparison)
        for row in rows
        if row.comparison
        and row.result.params["weight"] == SUBNORMAL
        and row.result.knobs["denormals"] == "flush"
    ]
    if not flushed:
        return "The cost of subnormal weights was not measured."
    figures = " and ".join(
        f"{row.speedup} with oneDNN {row.result.knobs['onednn']}" for row, _ in flushed
    )
    if any((comparison.low or 0) > _PENALTY for _, comparison in flushed):
        finding = "This CPU pays for subnormal weights"
    elif all(comparison.high and comparison.high < _PENALTY for _, comparison in flushed):
        finding = "This CPU shows no denormal penalty"
    else:
        finding = "The times leave open whether this CPU has a small denormal penalty"
    return f"{finding}: the speed-up from flushing is {figures}."


def _profile(row: Row) -> str:
    operators = row.result.details.get("profile", [])[:2]
    return ", ".join(f"{o['operator']} {format_time(o['self_time'])}" for o in operators) or "-"


def report(run: Run, rows: list[Row]) -> tuple[str, list[Block]]:
    times = [VARIANT, metric("mean", "latency_mean"), *COMPARED, metric("output_max", "output_max")]
    return _conclusion(rows), [
        table("Time", rows, times),
        table(
            "Kernels", rows, [VARIANT, detail("kernel", "kernel"), metric("heap peak", "heap_peak")]
        ),
        table("Profile of one call", rows, [VARIANT, ("most time in", _profile)]),
    ]
