"""The benchmark's tables and its chart, from the timings that a folder has."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from suite import OURS, OURS_FOR_MEMORY, Files, Model

from torchmedic.core.units import MIB
from torchmedic.records.run import Result, Run, format_knobs
from torchmedic.records.runfile import load_run
from torchmedic.report import phrases

# The tables replace what stands between these lines of benchmarks.md.
BEGIN, END = "<!-- benchmarks/peers writes from here -->", "<!-- to here -->"
# For a model that is about memory: the share of the leanest peer's growth that is aimed at, and
# the share of the fastest peer's speed that `--goal memory` should keep.
GROWTH_AIM, LEAN_SPEED_AIM = 0.4, 0.9
CHART_COLUMNS = 3
GREY, BLUE = "#aab2bd", "#0072b2"


@dataclass(frozen=True)
class Timing:
    model: Model
    run: Run

    @property
    def results(self) -> dict[str, Result]:
        return {result.workload: result for result in self.run.results if result.status == "ok"}

    def best_peer(self, metric: str) -> Result:
        peers = [result for label, result in self.results.items() if label in self.model.peers]
        return min(peers, key=lambda result: result.value(metric))

    def share(self, label: str, metric: str) -> float:
        """Of the best peer's figure."""
        return self.results[label].value(metric) / self.best_peer(metric).value(metric)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _verdict(text: str, met: bool) -> str:
    return text if met else f"**missed**: {text}"


def _speed(timing: Timing, label: str, aim: float) -> str:
    """Rounded down, so that a near miss never reads as the target."""
    speed = math.floor(100 / timing.share(label, "latency_mean")) / 100
    return _verdict(f"{speed:.2f}x {timing.best_peer('latency_mean').workload}", speed >= aim)


def _share(timing: Timing, label: str, metric: str, aim: float) -> str:
    share = math.ceil(100 * timing.share(label, metric)) / 100
    return _verdict(f"{share:.2f} of {timing.best_peer(metric).workload}'s", share <= aim)


def _targets(timing: Timing) -> dict[str, str]:
    """What was reached, by the target's wording."""
    model, reached = timing.model, {}
    if model.aim and OURS in timing.results:
        rival = "the fastest peer" if len(model.peers) > 1 else model.peers[0]
        reached[f"{model.title}: {model.aim}x {rival}"] = _speed(timing, OURS, model.aim)
    if model.about_memory and {OURS, OURS_FOR_MEMORY} <= timing.results.keys():
        growth = f"{model.title}: at most {GROWTH_AIM} of the leanest peer's growth"
        reached[growth] = _share(timing, OURS, "rss_growth", GROWTH_AIM)
        lean = f"{model.title} under `--goal memory`"
        reached[f"{lean}: the lowest peak"] = _share(timing, OURS_FOR_MEMORY, "rss_peak", 1)
        speed = _speed(timing, OURS_FOR_MEMORY, LEAN_SPEED_AIM)
        reached[f"{lean}: {LEAN_SPEED_AIM}x the fastest peer"] = speed
    return reached


def _targets_table(timings: dict[int, list[Timing]]) -> str:
    columns = [
        {target: text for timing in each for target, text in _targets(timing).items()}
        for each in timings.values()
    ]
    targets = dict.fromkeys(target for column in columns for target in column)
    rows = [[target, *(column.get(target, "not run") for column in columns)] for target in targets]
    return _table(["target", *(phrases.count(threads, "thread") for threads in timings)], rows)


def _figures(run: Run, result: Result) -> list[str]:
    if result.status != "ok":
        return [result.status, "", "", "", ""]
    comparison = run.comparison(result.id)
    return [
        phrases.metric(result, "latency_mean"),
        phrases.speedup(vars(comparison)) if comparison else "",
        *(f"{result.value(size) / MIB:.0f}" for size in ("rss_growth", "rss_peak")),
        phrases.error(result.value("error")),
    ]


def _results_table(timings: list[Timing]) -> str:
    header = ["model", "contender", "mean", "against eager", "growth, MiB", "peak, MiB", "error"]
    rows = [
        ["" if index else timing.model.title, result.workload, *_figures(timing.run, result)]
        for timing in timings
        for index, result in enumerate(timing.run.results)
    ]
    return _table(header, rows)


def _recipes_table(timings: dict[int, list[Timing]]) -> str:
    rows = {}
    for timing in (timing for each in timings.values() for timing in each):
        threads = phrases.count(timing.run.summary["tuned_on"], "thread")
        for label, knobs in timing.run.summary["recipes"].items():
            name = timing.model.title + ("" if label == OURS else ", `--goal memory`")
            chosen = {knob: value for knob, value in knobs.items() if knob != "threads"}
            rows[name, threads] = [name, threads, f"`{format_knobs(chosen)}`"]
    return _table(["model", "tuned on", "recipe"], rows.values())


def tables(timings: dict[int, list[Timing]]) -> str:
    parts = ["### Targets", _targets_table(timings)]
    for threads, each in timings.items():
        parts += [f"### On {phrases.count(threads, 'thread')}", _results_table(each)]
    return "\n\n".join([*parts, "### Recipes", _recipes_table(timings)])


def draw(timings: list[Timing], threads: int, path: Path) -> None:
    """A panel for each model, with each contender's speed as a multiple of eager's."""
    rows = math.ceil(len(timings) / CHART_COLUMNS)
    figure = Figure(figsize=(9, 0.4 + 1.7 * rows), layout="constrained")
    figure.suptitle(
        f"Speed against eager PyTorch, in float32 on {phrases.count(threads, 'thread')}"
    )
    for index, timing in enumerate(timings, 1):
        means = {label: result.value("latency_mean") for label, result in timing.results.items()}
        labels = [label for label in (*timing.model.peers, OURS) if label in means]
        speeds = [means["eager"] / means[label] for label in labels]
        axes = figure.add_subplot(rows, CHART_COLUMNS, index)
        bars = axes.barh(labels, speeds, color=[BLUE if name == OURS else GREY for name in labels])
        axes.bar_label(bars, fmt="{:.2f}x", padding=3)
        axes.set_title(timing.model.title, loc="left", fontsize=10, fontweight="bold")
        most_bars = max(len(each.model.peers) for each in timings) + 1
        axes.set(xticks=[], xlim=(0, 1.25 * max(speeds)), ylim=(most_bars - 0.5, -0.5))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def publish(folder: Path, models: list[Model], thread_counts: list[int], docs: Path | None) -> None:
    timings: dict[int, list[Timing]] = {}
    for threads in thread_counts:
        for model in models:
            path = Files(folder, model).timing(threads)
            if path.exists() and (run := load_run(path)).complete:
                timings.setdefault(threads, []).append(Timing(model, run))
    if not timings:
        raise SystemExit(f"error: {folder} has no timings yet; run the stage `time` first")
    text = tables(timings)
    print(text)
    if docs:
        page = docs / "benchmarks.md"
        before, rest = page.read_text(encoding="utf-8").split(BEGIN)
        after = rest.split(END)[1]
        page.write_text(f"{before}{BEGIN}\n\n{text}\n\n{END}{after}", encoding="utf-8")
        threads = min(timings)
        with matplotlib.rc_context({"font.size": 9, "svg.hashsalt": "peers"}):
            draw(timings[threads], threads, docs / "peers.svg")
