"""The shapes study."""

import statistics

from torchmedic.core.units import format_size
from torchmedic.records.noise import levels_off
from torchmedic.records.run import Run
from torchmedic.report import phrases
from torchmedic.report.view import Block, Table, Text
from torchmedic.report.views.bench.rows import COMPARED, VARIANT, Row, error, metric, table
from torchmedic.workloads.buckets import padded_size

_EVERY = 100


def _growth(row: Row) -> list[int]:
    initial = int(row.result.value("rss_initial") or 0)
    return [size - initial for size in row.result.samples.get("rss", [])]


def _heights(heights: list[int], rows: list[Row]) -> Table:
    import numpy  # slow to import

    schemes = dict.fromkeys(
        str(r.result.knobs["bucket"]) for r in rows if "bucket" in r.result.knobs
    )
    lines = []
    for scheme in ("off", *schemes):
        sizes = [padded_size(height, scheme) for height in heights]
        figures = [statistics.fmean(sizes), *map(float, numpy.percentile(sizes, [50, 95]))]
        lines.append(
            [
                "as drawn" if scheme == "off" else f"padded to {scheme}",
                *(f"{round(figure, 3):.10g}" for figure in (*figures, min(sizes), max(sizes))),
                str(len(set(sizes))),
                f"{sum(sizes) / sum(heights) - 1:+.1%}" if scheme != "off" else "-",
            ]
        )
    return Table("Heights", ["", "mean", "p50", "p95", "min", "max", "distinct", "rows"], lines)


def _curve(rows: list[Row], served: int) -> Table:
    marks = sorted({*range(_EVERY, served + 1, _EVERY), served})
    curves = [_growth(row) for row in rows]
    lines = [[str(mark), *(format_size(curve[mark - 1]) for curve in curves)] for mark in marks]
    return Table("Resident growth", ["after", *(row.variant for row in rows)], lines)


def _conclusion(rows: list[Row], served: int) -> str:
    first, *others = rows
    trend = {True: " and levels off", False: " and is still rising", None: ""}
    subject = "Memory" if first.variant == "baseline" else f"Under {first.variant}, memory"
    text = (
        f"{subject} grows by {phrases.metric(first.result, 'rss_growth')} over "
        f"{phrases.count(served, 'request')}{trend[levels_off(_growth(first), 0)]}."
    )
    if others:
        best = min(others, key=lambda row: row.result.value("rss_growth") or 0)
        less = (best.result.value("rss_growth") or 0) < (first.result.value("rss_growth") or 0)
        text += (
            f" {'It grows least' if less else 'No variant grows less; the nearest is'} with "
            f"{best.variant}: {phrases.metric(best.result, 'rss_growth')}"
            f"{f', at {best.speedup} the speed' if best.comparison else ''}."
        )
    return text


def report(run: Run, rows: list[Row]) -> tuple[str, list[Block]]:
    done = [row for row in rows if row.ok]
    served, asked = min(len(_growth(row)) for row in done), run.summary["options"]["n"]
    times = [VARIANT, *(metric(name, f"latency_{name}") for name in ("mean", "p50", "p95"))]
    words = {True: "yes", False: "no", None: "-"}
    memory = [VARIANT, metric("initial", "rss_initial"), metric("total growth", "rss_growth")]
    memory.append(metric("live at the end", "live_growth"))
    memory.append(("levels off", lambda row: words[levels_off(_growth(row), 0)]))
    notes = ["Total growth is the peak, which comes during a request, less the initial memory."]
    if served < asked:
        notes.append(f"--budget shortened --n from {asked} to {served}.")
    if any(row.result.details.get("lossy") for row in done):
        notes.append("The model sees the padding, which may change its outputs: see the error.")
    return _conclusion(done, served), [
        _heights(done[0].result.samples["height"][:served], done),
        table("Time", rows, [*times, *COMPARED, error("error")]),
        table("Memory", done, memory),
        _curve(done, served),
        Text("", notes),
    ]
