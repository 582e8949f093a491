"""The doctor's report, which fits one screen."""

import shlex
from typing import Any

from torchmedic.core.records import Comparison, Result, Run, format_knobs
from torchmedic.core.units import MIB, digits, format_size, format_time
from torchmedic.engine.search.goal import Goal, saving
from torchmedic.report import phrases
from torchmedic.report.causes import causes, trades
from torchmedic.report.kinds import side_by_side
from torchmedic.report.view import Block, Table, Text, View

_NO_GAIN = "no measurable gain"


def view(run: Run) -> View:
    summary = run.summary
    if len(summary.get("kinds", ())) > 1:
        return side_by_side(run)
    title = f"doctor {summary.get('target', '')}"
    if "inputs" in summary:
        inputs = " ".join(text.removesuffix(":float32") for text in summary["inputs"])
        title += f", {inputs}, {phrases.count(summary['threads'], 'thread')}"
    notes = Text("", run.notes)
    if run.recipe is None:
        conclusion = "The run ended early. Nothing was confirmed, and no recipe was written."
        return View(title, conclusion, [phrases.findings(run.findings), notes])
    before, after = run.result(run.recipe["baseline"]), run.result(run.recipe["candidate"])
    timing = run.comparison(after.id) if after is not before else None
    figures = _serving(run, before, after) if "workers" in summary else _figures(run, before, after)
    blocks: list[Block] = [figures, phrases.findings(run.findings, most=4), *causes(run)]
    blocks += [_recipe(run, run.recipe, timing), _rejected(run), _usage(run, run.recipe), notes]
    return View(title, _conclusion(run, before, after, timing), blocks)


def _conclusion(run: Run, before: Result, after: Result, timing: Comparison | None) -> str:
    summary = run.summary
    goal = Goal(summary["goal"], summary.get("max_memory"), summary.get("max_latency"))
    if timing is None:
        if summary["outcome"] == "unverifiable":
            return "No change could be verified on this model, so the recipe is empty."
        if not goal.fits(before):
            limits = [f"--max-memory {format_size(goal.max_memory)}"] if goal.max_memory else []
            limits += [f"--max-latency {format_time(goal.max_latency)}"] if goal.max_latency else []
            return f"Nothing fits in {' and '.join(limits)}, so the recipe is empty."
        return "Nothing was measurably better than the model as it is, so the recipe is empty."
    launches = "one launch pair" if timing.launches == 1 else f"{timing.launches} launch pairs"
    what = "the requests a second" if "workers" in summary else "as fast"
    speed = f"{phrases.speedup(vars(timing))} {what}, at 95% over {launches}"
    if summary["outcome"] == "cured":
        speed = f"serves {speed}" if "workers" in summary else speed
        return f"The model as it is gives wrong results. The recipe is right, and {speed}."
    if "workers" in summary:
        return f"With {_setup(run, after)}, the recipe serves {speed}."
    saved = saving(before, after)
    memory = f", and needs {format_size(saved)} less memory" if saved > 6 * MIB else ""
    if -saved > max(6 * MIB, 0.02 * (before.value("rss_peak") or 0)):
        memory = f", but needs {format_size(-saved)} more memory"
    return f"The recipe is {speed}{memory}."


def _figures(run: Run, before: Result, after: Result) -> Table:
    sides = [before] if after is before else [before, after]
    gates = [run.summary.get("baseline_gate"), run.summary.get("gate")][: len(sides)]
    served = run.result(before.details["memory_result"]).value("requests") or 0
    names = {"latency_mean": "mean latency", "latency_p50": "p50", "latency_p95": "p95"}
    names |= {
        "rss_peak": "peak memory",
        "rss_growth": f"growth in {phrases.count(served, 'request')}",
    }
    names = {name: label for name, label in names.items() if name in before.metrics}
    rows = [
        [label, *(phrases.metric(result, name) for name in names), phrases.error(error)]
        for label, result, accuracy in zip(("before", "after"), sides, gates, strict=False)
        for error in [run.result(accuracy).value("error") if accuracy else None]
    ]
    return Table("", ["", *names.values(), "error"], rows)


def _setup(run: Run, result: Result) -> str:
    threads = int(result.knobs.get("threads", run.summary["threads"]))
    workers = phrases.count(result.params["workers"], "worker")
    return f"{workers} of {phrases.count(threads, 'thread')}"


def _serving(run: Run, before: Result, after: Result) -> Table:
    """The confirmed sides, and then the other set-ups from their one launch."""
    sides = [("before", before)] + ([] if after is before else [("after", after)])
    shown = [(result.knobs, result.params) for _, result in sides]
    for result in map(run.result, run.summary.get("splits", [])):
        if result.status == "ok" and (result.knobs, result.params) not in shown:
            sides.append(("tuned" if result.knobs.keys() - {"threads"} else "as it is", result))
    rows = [
        [
            label,
            _setup(run, result),
            digits(result.value("throughput") or 0),
            *(phrases.metric(result, name) for name in ("latency_p50", "latency_p99")),
            *(phrases.metric(result, name) for name in ("latency_max", "pss_total")),
        ]
        for label, result in sides
    ]
    return Table("", ["", "", "requests/s", "p50", "p99", "slowest", "total PSS"], rows)


def _gain(entry: dict[str, Any]) -> str:
    memory = f", saves {format_size(entry['saved'])}" if entry["saved"] > 6 * MIB else ""
    if entry.get("uncached"):
        memory += f", keeps {format_size(entry['uncached'])} less of kernels"
    return phrases.speedup(entry) + memory


def _recipe(run: Run, recipe: dict[str, Any], timing: Comparison | None) -> Table:
    gains = {entry["knob"]: _gain(entry) for entry in run.summary.get("contributions", [])}
    fixed = {"threads": "as given"} if run.options.get("threads") else {}
    alone = timing and len(recipe["knobs"].keys() - fixed.keys()) == 1
    other = phrases.speedup(vars(timing)) if timing and alone else "not measured apart"
    rows = [[f"{k}={v}", (gains | fixed).get(k, other)] for k, v in recipe["knobs"].items()]
    for key, value, what in [
        ("rewrite", False, "left alone"),
        ("output", "contiguous", "made contiguous"),
    ]:
        names = [name for name, layer in recipe["layers"].items() if layer.get(key) == value]
        more = f" and {len(names) - 4} more" if names[4:] else ""
        rows += [[what, ", ".join(names[:4]) + more]] if names else []
    return Table(
        "Recipe: what each knob adds to the others, from one launch of the search", [], rows
    )


def _rejected(run: Run) -> Text:
    """What only lost a race shares one line, and what the trade shows is not repeated."""
    summary, traded = run.summary, [trial.change for trial in trades(run)]
    by_reason: dict[str, list[str]] = {}
    for entry in summary.get("rejected", []):
        reason, name = entry["reason"], format_knobs(entry["knobs"])
        if reason.startswith("slower ("):
            reason, name = _NO_GAIN, name + reason.removeprefix("slower")
        elif reason.endswith((" gave more", _NO_GAIN, "to the rest")):
            reason = _NO_GAIN
        elif reason.startswith(idle := f"{name} has no effect: "):
            reason = reason.removeprefix(idle)
        if reason != _NO_GAIN or entry["knobs"] not in traded:
            by_reason.setdefault(reason, []).append(name)
    if untried := summary.get("untried"):
        by_reason["not tried within the budget"] = [format_knobs(knobs) for knobs in untried]
    if _NO_GAIN in by_reason:
        by_reason["no better"] = by_reason.pop(_NO_GAIN)
    lines = [f"{reason}: {'; '.join(names)}" for reason, names in by_reason.items()]
    lines += [
        f"{format_knobs(entry['knobs'])} needs --allow {','.join(entry['allow'])}: "
        f"{_gain(entry)} on top, its error not checked"
        for entry in summary.get("also", [])
    ]
    return Text("Left out", lines)


def _usage(run: Run, recipe: dict[str, Any]) -> Text:
    path, lines = run.summary["recipe"], []
    if recipe["knobs"]:
        lines.append(f"Python      model = torchmedic.apply(model, {path!r})")
    if recipe["knobs"] and "workers" in run.summary:
        lines.append(f"server      {_setup(run, run.result(recipe['candidate']))}")
    if variables := run.summary["environment"]:
        settings = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
        lines.append(f"shell       torchmedic run {shlex.quote(path)} -- python your_script.py")
        lines.append(f"Dockerfile  ENV {settings}")
    return Text("Use it", lines, code=True)
