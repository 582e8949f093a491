"""The part of the doctor's report that says where the time and the memory go."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from torchmedic.catalog.knobs import all_knobs
from torchmedic.core.evidence import Memory, Trial, observations, trials
from torchmedic.core.observation import LayerProfile, Observation
from torchmedic.core.records import Run, format_knobs
from torchmedic.core.units import digits, format_size, format_time
from torchmedic.report import phrases
from torchmedic.report.prospects import prospects
from torchmedic.report.view import Block, Table, Text

# Few enough to leave the report on one screen. The run file has them all.
_TOP_LAYERS, _TOP_OPERATORS, _TOP_KINDS = 3, 3, 5
# A row with less of the time than this is not worth its line.
_LEAST_SHARE = 0.02


def causes(run: Run) -> list[Block]:
    """Under the goal `memory`, what each knob trades takes the place of the tables of time."""
    sides, memory = observations(run), _memory(run.summary)
    if traded := trades(run):
        return [_trade(traded), Text("", memory)]
    if "before" not in sides or not sides["before"].layers:
        return [Text("", memory)]
    before = sides["before"]
    speedup = _confirmed_speedup(run)
    if "after" in sides and speedup and sides["after"].seconds:
        sides["after"] = _scaled(sides["after"], before.seconds / speedup)
    lines = [_kinds(before), *memory, *prospects(run, sides, speedup or 1.0)]
    return [
        _layers(before, sides.get("after"), "after, scaled" if speedup else "after"),
        _operators(before),
        Text("", lines),
    ]


def _confirmed_speedup(run: Run) -> float | None:
    """None for several workers, whose speed-up is not that of one request."""
    if run.recipe is None or "workers" in run.summary:
        return None
    timing = run.comparison(run.recipe["candidate"])
    return timing.speedup if timing else None


def _scaled(seen: Observation, seconds: float) -> Observation:
    """The two profiles are taken minutes apart, so only their shares compare as they are."""
    factor = seconds / seen.seconds
    layers = [
        replace(row, seconds=row.seconds * factor, gflops=row.gflops and row.gflops / factor)
        for row in seen.layers
    ]
    return replace(seen, layers=layers, seconds=seconds)


def _short(kernel: str | None) -> str:
    """Without the library's name, so that a row fits on one line."""
    return (kernel or "-").removeprefix("oneDNN ").removeprefix("torch ").removeprefix("native ")


def _time(seconds: float, seen: Observation) -> str:
    return f"{format_time(seconds)} {seconds / seen.seconds:.0%}"


def _cells(row: LayerProfile | None) -> list[str]:
    if row is None:
        return ["-", "-", "-"]
    rate = digits(row.gflops) if row.gflops else "-"
    return [f"{format_time(row.seconds)} {row.share:.0%}", _short(row.kernel), rate]


def _layers(before: Observation, after: Observation | None, heading: str) -> Table:
    top = sorted(before.layers, key=lambda row: -row.seconds)[:_TOP_LAYERS]
    top = top[:1] + [row for row in top[1:] if row.share >= min(_LEAST_SHARE, top[0].share / 10)]
    peaks = [side.peak_gflops or 0 for side in (before, after) if side]
    if after and after.threads != before.threads:
        peak = " then ".join(map(digits, peaks))
    else:
        peak = digits(max(peaks))
    columns = [f"Time; peak {peak} GFLOP/s", "before", "kernel", "GFLOP/s"]
    rows = [[f"{row.module} ({row.type})".lstrip(), *_cells(row)] for row in top]
    later = {row.module: row for row in after.layers} if after else {}
    if any(row.module in later for row in top):  # Another runtime shows no layers.
        columns += [heading, "kernel", "GFLOP/s"]
        for cells, row in zip(rows, top, strict=True):
            cells += _cells(later.get(row.module))
    return Table("", columns, rows)


def _operators(seen: Observation) -> Table:
    rows = [
        [
            row.operator,
            _time(row.seconds, seen),
            str(row.calls or "-"),
            row.line or "-",
        ]
        for row in seen.operators[:_TOP_OPERATORS]
        if row.seconds >= _LEAST_SHARE * seen.seconds
    ]
    return Table("", ["Operator", "before", "calls", "line"], rows)


def _kinds(seen: Observation) -> str:
    shares: defaultdict[str, float] = defaultdict(float)
    for row in seen.layers:
        shares[row.type] += row.share
    top = sorted(shares.items(), key=lambda pair: -pair[1])[:_TOP_KINDS]
    top = top[:1] + [pair for pair in top[1:] if pair[1] >= _LEAST_SHARE]
    return "Time by kind of layer: " + ", ".join(f"{kind} {share:.0%}" for kind, share in top)


def _memory(summary: dict[str, Any]) -> list[str]:
    sides = {side: Memory(**data) for side, data in summary.get("memory", {}).items()}
    if "before" not in sides:
        return []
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
    return [f"Memory: {', '.join(parts)}{trend}"]


def trades(run: Run) -> list[Trial]:
    """The first replay of each value of a memory knob, in a search for memory."""
    traded = {name for name, knob in all_knobs().items() if knob.group == "memory"}
    found: dict[str, Trial] = {}
    for trial in trials(run) if run.summary.get("goal") == "memory" else []:
        replayed = "rss" in trial.new.samples and trial.new.stage == "search"
        if replayed and len(trial.change) == 1 and trial.change.keys() <= traded:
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
