"""A view's figures for other programs, in seconds and bytes."""

import csv
import io
import json
import math

from torchmedic.core.errors import TorchmedicError
from torchmedic.records.run import format_knobs
from torchmedic.records.unpaired import mean_margin
from torchmedic.report.entries import format_params
from torchmedic.report.terminal import printable
from torchmedic.report.view import View

_COLUMNS = ("id", "stage", "reported", "workload", "params", "knobs", "status", "reason", "host")
_COMPARED = ("baseline", "speedup", "low", "high", "verdict", "launches")
# Smaller is better for each, as the action's customSmallerIsBetter needs. Growth is left out: near
# zero, its ratio from one commit to the next would raise false alerts.
_TRACKED = ("latency_mean", "latency_p50", "latency_p95", "rss_peak", "heap_peak", "storage_bytes")


def _cell(value: object) -> object:
    """A spreadsheet takes text that starts with one of these for a formula."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)


def render_csv(view: View) -> str:
    entries = {entry.result.id: entry for entry in view.entries}.values()
    metrics = list({name: None for entry in entries for name in entry.result.metrics})
    rows: list[list[object]] = [[*_COLUMNS, *_COMPARED, *metrics]]
    for entry in entries:
        result = entry.result
        own = vars(result) | {
            "reported": str(entry.reported).lower(),
            "params": format_params(result.params),
            "knobs": format_knobs(result.knobs) if result.knobs else "",
        }
        compared = [getattr(entry.comparison, name, None) for name in _COMPARED]
        rows.append([*map(own.get, _COLUMNS), *compared, *map(result.value, metrics)])
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def render_github_benchmark(view: View) -> str:
    points = []
    for entry in view.entries:
        result = entry.result
        for name in _TRACKED if entry.reported and result.status == "ok" else ():
            metric = result.metrics.get(name)
            if metric and math.isfinite(metric.value):
                margin = mean_margin(result) if name == "latency_mean" else None
                point = {"name": f"{entry.name}: {name}", **vars(metric)}
                point["range"] = "" if margin is None else f"± {margin:.3g}"
                points.append(point | {"extra": f"{format_knobs(result.knobs)}\n{view.origin}"})
    if not points:
        raise TorchmedicError(
            f"the run '{view.title}' has no time or memory to track",
            "give a finished run of doctor or bench",
        )
    return json.dumps(points, indent=2) + "\n"
