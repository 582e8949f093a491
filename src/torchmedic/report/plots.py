"""The plots that a run's data allows, whichever command made it."""

from collections import defaultdict
from collections.abc import Iterator

from torchmedic.records.run import Result, Run, format_knobs
from torchmedic.records.unpaired import varies
from torchmedic.report.causes import trades
from torchmedic.report.scores import trade_plots
from torchmedic.report.view import Axis, Bars, Chart, Entry, Plot, Series, Speedups
from torchmedic.report.views.bench import sparse
from torchmedic.report.views.bench.rows import rows_of

# More than these cannot be told apart. The table of results has them all.
_MOST_ROWS, _MOST_SERIES, _MOST_LAYERS, _MOST_WORKLOADS = 40, 10, 15, 4
_MEMORY_TITLE, _LAYERS_TITLE = "Memory over requests", "Time per layer"


def plots(run: Run, named: list[Entry]) -> list[Plot]:
    timed = [e for e in named if e.result.status == "ok" and e.result.value("latency_mean")]
    reported = list({e.result.id: e for e in reversed(timed) if e.reported}.values())[::-1]
    by_workload = defaultdict(list)
    for entry in reported:
        by_workload[entry.workload].append(entry)
    found: list[Plot] = [*_break_even(run), *trade_plots(run), *_speedups(reported), *_layers(run)]
    for name, group in list(by_workload.items())[:_MOST_WORKLOADS]:
        suffix = f": {name}" if len(by_workload) > 1 else ""
        replays = {e.label: _replay(run, e.result) for e in group[:_MOST_SERIES]}
        found += [*_memory(replays, suffix), *_sizes(replays, suffix)]
        found += _trade(group) if len(by_workload) == 1 else []
    found += [*_searched_trade(run), *_search(run, timed)]
    main = next((plot for plot in found if plot.title.startswith(_main_titles(run))), None)
    return sorted(found, key=lambda plot: plot is not main)


def _main_titles(run: Run) -> tuple[str, ...]:
    """How the title of the plot behind the main finding starts; empty where the first will do."""
    cost = run.findings[0].evidence.get("cost", {}) if run.findings else {}
    about_memory = run.summary.get("goal") == "memory" or run.summary.get("study") == "shapes"
    if about_memory or cost.get("bytes"):
        return (_MEMORY_TITLE,)
    if run.command == "doctor" and "workers" not in run.summary:
        return (_LAYERS_TITLE,)
    return ()


def _replay(run: Run, result: Result) -> Result:
    return run.result(result.details.get("memory_result", result.id))


def _speedups(reported: list[Entry]) -> Iterator[Speedups]:
    alone = len({entry.workload for entry in reported}) == 1
    rows = [(e.label if alone else e.name, e.comparison) for e in reported if e.comparison]
    caption = "Each variant against its baseline, with the 95% interval."
    if any(comparison.launches == 1 for _, comparison in rows):
        caption += " A hollow point is from a single launch."
    for start in range(0, min(len(rows), 5 * _MOST_ROWS), _MOST_ROWS):
        part = rows[start : start + _MOST_ROWS]
        place = f", {start + 1} to {start + len(part)} of {len(rows)}" if rows[_MOST_ROWS:] else ""
        yield Speedups(f"Speed-up{place}", caption, part)


def _break_even(run: Run) -> Iterator[Chart]:
    rows = rows_of(run) if run.summary.get("study") == "sparse" else []
    for metric, cost in [("latency_mean", "time"), ("storage_bytes", "bytes")]:
        series = [
            Series(name, [x for x, _ in points], [y for _, y in points])
            for name, found in sparse.ratios(rows, metric).items()
            if (points := sorted(point for point in found if min(point) > 0))
        ]
        if series:
            caption = "Sparse wins below the dashed line, which is the dense form of the matrix."
            x, y = Axis("density", log=True), Axis(f"{cost}, as a multiple of dense", log=True)
            yield Chart(
                f"Sparse break-even in {cost}", caption, x, y, series[:_MOST_SERIES], True, 1
            )


def _search(run: Run, timed: list[Entry]) -> Iterator[Speedups]:
    rows = []
    for entry in timed:
        if entry.comparison and entry.result.stage == "search":
            old, new = run.result(entry.comparison.baseline).knobs, entry.result.knobs
            steps = [f"{name}={value}" for name, value in new.items() if old.get(name) != value]
            steps += [f"without {name}" for name in old if name not in new]
            rows.append((" ".join(steps) or "other layer choices", entry.comparison))
    if rows:
        caption = (
            "Each step against the best variant until then, with the 95% interval of one launch. "
            "These figures only steered the search."
        )
        yield Speedups("What the search tried", caption, rows[: 2 * _MOST_ROWS])


def _memory(replays: dict[str, Result], suffix: str) -> Iterator[Chart]:
    series = [
        Series(label, list(range(len(curve) + 1))[-len(points) :], points)
        for label, result in replays.items()
        if (curve := result.samples.get("rss", []))[1:]
        for points in [[*filter(None, [result.value("rss_initial")]), *curve]]
    ]
    if series:
        caption = "Resident memory after each request, in a fresh process."
        x, y = Axis("requests served"), Axis("resident memory", "B")
        yield Chart(_MEMORY_TITLE + suffix, caption, x, y, series, joined=True)


def _sizes(replays: dict[str, Result], suffix: str) -> Iterator[Chart]:
    series = [
        Series(label, result.samples["elements"], result.samples["latency"])
        for label, result in replays.items()
        if varies(result)
    ]
    if series:
        caption = "One point a request."
        x, y = Axis("elements in the input", log=True), Axis("latency", "s", log=True)
        yield Chart(f"Latency against input size{suffix}", caption, x, y, series)


def _trade(group: list[Entry]) -> Iterator[Chart]:
    series = [
        Series(entry.label, [entry.result.metrics["latency_mean"].value], [peak])
        for entry in group[:_MOST_SERIES]
        if (peak := entry.result.value("rss_peak"))
    ]
    if series[1:]:
        x, y = Axis("mean latency", "s"), Axis("peak resident memory", "B")
        caption = "Lower left is better. The speed-ups say which gaps in latency exceed the noise."
        yield Chart("Memory against latency", caption, x, y, series)


def _searched_trade(run: Run) -> Iterator[Chart]:
    """The search's replays differ in length, so each counts only against its own rival."""
    series = [
        Series(format_knobs(trial.change), [1 / trial.timing.speedup], [new / old])
        for trial in trades(run)[: _MOST_SERIES - 1]
        if (old := trial.old.value("rss_peak")) and (new := trial.new.value("rss_peak"))
    ]
    if series:
        caption = "Each change that the search tried, as a share of the same variant without it."
        x, y = Axis("mean latency", "%"), Axis("peak resident memory", "%")
        series = [Series("without the change", [1], [1]), *series]
        yield Chart("Memory against latency, in the search", caption, x, y, series)


def _layers(run: Run) -> Iterator[Bars]:
    seconds: dict[str, dict[str, float]] = {}
    labels: dict[str, str] = {}
    for side, layers in (run.summary.get("layers") or {}).items():
        for layer in layers or []:
            name, times = layer["module"], seconds.setdefault(side, {})
            labels.setdefault(name, f"{name or 'the root'} ({layer['type']})")
            times[name] = times.get(name, 0) + layer["seconds"]
    names = sorted(labels, key=lambda name: -max(times.get(name, 0) for times in seconds.values()))
    if names:
        shown = names[:_MOST_LAYERS]
        caption = "Each module's own time, from a profiling run that is separate from the timing."
        caption += f" The costliest {len(shown)} of {len(names)}." if shown != names else ""
        if any(name not in times for name in shown for times in seconds.values()):
            caption += " A module that was fused into another has no bar of its own."
        groups = {side: [times.get(name) for name in shown] for side, times in seconds.items()}
        x = Axis("time in one request", "s")
        yield Bars(_LAYERS_TITLE, caption, x, [labels[name] for name in shown], groups)
