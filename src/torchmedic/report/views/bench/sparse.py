"""The sparse study."""

import itertools
from collections.abc import Sequence

from torchmedic.core.units import digits, format_size
from torchmedic.records.run import Run
from torchmedic.report import phrases
from torchmedic.report.view import Block, Table, Text
from torchmedic.report.views.bench.rows import COMPARED, Column, Row, detail, error, metric, table


def break_even(points: Sequence[tuple[float, float]]) -> str:
    """The density at which a cost's ratio to dense reaches 1, on a line between two points."""
    points = sorted(points)
    if points[0][1] > 1:
        return f"below {points[0][0]:g}"
    for (low, under), (high, over) in itertools.pairwise(points):
        if over > 1:
            return f"about {low + (high - low) * (1 - under) / (over - under):.2g}"
    return f"above {points[-1][0]:g}"


def _name(row: Row) -> str:
    knobs = {name: str(v).replace("default", "dense") for name, v in row.result.knobs.items()}
    right = "" if row.result.params["only_storage"] else f" x {knobs.get('rhs')}"
    threads = f" threads={knobs['threads']}" if "threads=" in row.variant else ""
    return f"{knobs['backend']} {knobs['lhs']}{right}{threads}"


def _is_dense(row: Row) -> bool:
    return row.result.knobs["lhs"] == row.result.knobs["rhs"] == "default"


def _ratio(row: Row, rows: list[Row], name: str) -> float | None:
    """To the dense form of the same matrix, in the same backend."""
    params, value = row.result.params, row.result.value(name)
    dense: float | None = 4 * params["lhs_row_dim"] * params["lhs_col_dim"]
    if name != "storage_bytes":
        knobs = row.result.knobs | {"lhs": "default", "rhs": "default"}
        twins = (r.result for r in rows if r.case == row.case and r.result.knobs == knobs)
        dense = next((twin.value(name) for twin in twins), None)
    return value / dense if value is not None and dense else None


def ratios(rows: list[Row], cost: str) -> dict[str, list[tuple[float, float]]]:
    """For each sparse variant, each density with its ratio to dense in the metric `cost`."""
    series: dict[str, list[tuple[float, float]]] = {}
    for row in rows:
        if row.ok and not _is_dense(row) and (ratio := _ratio(row, rows, cost)) is not None:
            series.setdefault(_name(row), []).append((row.result.params["density"], ratio))
    return {name: points for name, points in series.items() if points[1:]}


def _break_evens(rows: list[Row]) -> list[list[str]]:
    times, sizes = ratios(rows, "latency_mean"), ratios(rows, "storage_bytes")
    return [
        [name, break_even(times[name]) if name in times else "-", break_even(points)]
        for name, points in sizes.items()
    ]


def _conclusion(rows: list[Row], break_evens: list[list[str]]) -> str:
    if break_evens:
        name, time, size = break_evens[0]
        in_time = "" if time == "-" else f"{time} in time, and "
        return f"{name} breaks even with dense at a density {in_time}{size} in bytes."
    row = min((row for row in rows if row.ok), key=_is_dense)
    params, ratio = row.result.params, _ratio(row, rows, "latency_mean")
    text = (
        f"{_name(row)} holds {params['entries']:,} entries in "
        f"{phrases.metric(row.result, 'storage_bytes')}"
    )
    if not _is_dense(row):
        text += f", against {format_size(4 * params['lhs_row_dim'] * params['lhs_col_dim'])} dense"
    if "latency_mean" in row.result.metrics:
        text += f"; a product takes {phrases.metric(row.result, 'latency_mean')}"
        text += f", {digits(ratio)} times the dense one's time" if ratio and ratio != 1 else ""
    return f"{text}."


def _storage(row: Row) -> str:
    size = row.result.value("storage_bytes")
    return "-" if size is None else f"{size:,.0f}"


def report(run: Run, rows: list[Row]) -> tuple[str, list[Block]]:
    name: Column = ("variant", _name)
    memory = [name, ("storage_bytes", _storage), metric("building", "build_heap_peak")]
    memory += [metric("multiplying", "heap_peak"), metric("Massif", "massif_peak")]
    memory.append(detail("made dense", "fallback"))
    times = [name, metric("build", "build_time"), metric("product", "latency_mean"), *COMPARED]
    done, break_evens = [row for row in rows if row.ok], _break_evens(rows)
    params = done[0].result.params
    versions = {row.result.knobs["backend"]: row.result.details["version"] for row in done}
    notes = [
        f"The left side is {params['lhs_row_dim']}x{params['lhs_col_dim']} float32, in "
        f"{', '.join(f'{backend} {version}' for backend, version in versions.items())}."
    ]
    blocks: list[Block] = [table("Storage and heap peaks", done, memory)]
    blocks.append(table("Time", done, [*times, error("error")]))
    if not params["only_storage"]:
        notes.append("A speed-up is against the first variant of its case that ran.")
    blocks.append(Table("Break-even density against dense", ["", "time", "bytes"], break_evens))
    return _conclusion(rows, break_evens), [*blocks, Text("", notes)]
