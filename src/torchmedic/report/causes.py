"""The part of the doctor's report that says where the time and the memory go."""

from typing import Any

from torchmedic.core.evidence import Memory, Trial, trials
from torchmedic.core.records import Run, format_knobs
from torchmedic.core.units import digits, format_size, format_time
from torchmedic.report import phrases
from torchmedic.report.view import Block, Table, Text

_TOP_LAYERS = 3
_TRADED_KNOBS = {"cache", "allocator", "bucket"}


def causes(run: Run) -> list[Block]:
    """One table, to fit the screen: the trade under the goal `memory`, and else the layers."""
    traded = trades(run)
    return [_trade(traded) if traded else _layers(run.summary), _memory(run.summary)]


def _short(kernel: str | None) -> str:
    """Without the library's name, so that a row fits on one line."""
    return (kernel or "-").removeprefix("oneDNN ").removeprefix("torch ")


def _cells(row: dict[str, Any] | None) -> list[str]:
    if row is None:
        return ["-", "-", "-"]
    rate = digits(row["gflops"]) if row["gflops"] else "-"
    return [f"{format_time(row['seconds'])} {row['share']:.0%}", _short(row["kernel"]), rate]


def _layers(summary: dict[str, Any]) -> Table:
    layers = summary.get("layers", {})
    top = sorted(layers.get("before", []), key=lambda row: -row["seconds"])[:_TOP_LAYERS]
    if not top:
        return Table("", [], [])
    after = {row["module"]: row for row in layers["after"]}
    peaks = dict.fromkeys(digits(seen["peak_gflops"]) for seen in summary["observed"].values())
    threads = {seen["threads"] for seen in summary["observed"].values()}
    peak = " then ".join(peaks) if len(threads) > 1 else max(peaks, key=float)
    columns = [f"Time; peak {peak} GFLOP/s", "before", "kernel", "GFLOP/s"]
    rows = [[f"{row['module']} ({row['type']})".lstrip(), *_cells(row)] for row in top]
    if any(row["module"] in after for row in top):  # Another runtime shows no layers.
        columns += ["after", "kernel", "GFLOP/s"]
        for cells, row in zip(rows, top, strict=True):
            cells += _cells(after.get(row["module"]))
    return Table("", columns, rows)


def _memory(summary: dict[str, Any]) -> Text:
    sides = {side: Memory(**data) for side, data in summary.get("memory", {}).items()}
    if "before" not in sides:
        return Text("", [])
    memory = sides["before"]
    at = f" at {memory.activation_module}" if memory.activation_module else ""
    parts = [f"weights {format_size(memory.weights)}"]
    parts.append(f"activations {format_size(memory.activations)}{at}")
    if memory.kept:
        parts.append(f"kept {format_size(memory.kept)}")
    if memory.caches is not None and memory.free is not None:
        parts += [f"caches {format_size(memory.caches)}", f"held free {format_size(memory.free)}"]
    trends = {True: "levels off", False: "still rising"}
    before, after = (s.levels_off if s else None for s in (memory, sides.get("after")))
    trend = "" if before is None else f"; {trends[before]}"
    if after is not None and after != before:
        trend += f"; after: {trends[after]}"
    return Text("", [f"Memory: {', '.join(parts)}{trend}"])


def trades(run: Run) -> list[Trial]:
    """The first replay of each cache, allocator and bucket in a search for memory."""
    found: dict[str, Trial] = {}
    for trial in trials(run) if run.summary.get("goal") == "memory" else []:
        replayed = "rss" in trial.new.samples and trial.new.stage == "search"
        if replayed and len(trial.change) == 1 and trial.change.keys() <= _TRADED_KNOBS:
            found.setdefault(format_knobs(trial.change), trial)
    return list(found.values())


def _trade(traded: list[Trial]) -> Table:
    rows = [
        [
            format_knobs(trial.change),
            " to ".join(phrases.metric(side, "rss_growth") for side in (trial.old, trial.new)),
            f"{1 / trial.timing.speedup:.2f}x",
            phrases.metric(trial.new, "requests"),
            format_knobs({k: v for k, v in trial.old.knobs.items() if k != "threads"}),
        ]
        for trial in traded
    ]
    return Table("", ["Trade", "growth", "latency", "requests", "on top of"], rows)
