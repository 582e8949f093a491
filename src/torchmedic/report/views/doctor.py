"""The doctor's report, which fits one screen."""

import shlex
from typing import Any

from torchmedic.core import noise
from torchmedic.core.goal import Goal, saving
from torchmedic.core.records import Comparison, Result, Run, format_knobs
from torchmedic.core.units import digits, format_size, format_time
from torchmedic.report import phrases
from torchmedic.report.causes import causes, trades
from torchmedic.report.coverage import describe_coverage
from torchmedic.report.kinds import side_by_side
from torchmedic.report.view import Block, Table, Text, View

# The changes that lost for one of these reasons share a line.
_LINES = dict.fromkeys(("slower", "no-gain", "outdone", "redundant"), "no better")
_LINES["inconclusive"] = "inconclusive"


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
    blocks.append(Text("Checked", describe_coverage(run)))
    blocks += [_recipe(run, run.recipe, timing), _rejected(run), _usage(run, run.recipe), notes]
    return View(title, _conclusion(run, before, after, timing), blocks)


def _conclusion(run: Run, before: Result, after: Result, timing: Comparison | None) -> str:
    summary = run.summary
    if timing is None:
        return _why_empty(run, before)
    cured = "The model as it is gives wrong results, so the recipe changes its answers."
    opening = f"{cured} " if summary["outcome"] == "cured" else ""
    serves = "workers" in summary
    subject = f"With {_setup(run, after)}, the recipe" if serves else "The recipe"
    saved = 0 if serves else saving(before, after)
    memory = f"needs {format_size(abs(saved))} {'less' if saved > 0 else 'more'} memory"
    noticeable = abs(saved) > max(
        noise.MEMORY_NOISE, noise.MARGIN * (before.value("rss_peak") or 0)
    )
    if timing.verdict == "inconclusive":
        effect = f"effect on speed is inconclusive: {_open_figure(vars(timing))}."
        if noticeable:
            return f"{opening}{subject} {memory}. Its {effect}"
        return f"{opening}{subject}'s {effect}"
    speed = phrases.speedup(vars(timing))
    speed = f"serves {speed} the requests a second" if serves else f"is {speed} as fast"
    memory = f", {'and' if saved > 0 else 'but'} {memory}" if noticeable else ""
    return f"{opening}{subject} {speed}, {_confidence(timing.launches)}{memory}."


def _confidence(launches: int) -> str:
    return f"at 95% over {phrases.count(launches, 'launch pair')}"


def _open_figure(timing: dict[str, Any]) -> str:
    measured = f"it measured {timing['speedup']:.2f}x"
    if timing["low"] is None:
        return f"{measured}, from too few requests for an interval"
    interval, confidence = phrases.interval(timing), _confidence(timing["launches"])
    return f"{measured}, but the truth may be anywhere from {interval}, {confidence}"


def _why_empty(run: Run, before: Result) -> str:
    summary = run.summary
    goal = Goal(summary["goal"], summary.get("max_memory"), summary.get("max_latency"))
    if summary["outcome"] == "unverifiable":
        return (
            "This model is not verified: no change could be checked on it, so the recipe is empty."
        )
    if open_answer := summary.get("inconclusive"):
        return (
            f"The gain of {format_knobs(open_answer['knobs'])} is inconclusive: "
            f"{_open_figure(open_answer)}. The recipe stays empty. "
            f"--budget {open_answer['budget'] // 60}m would probably settle it."
        )
    if not goal.fits(before):
        limits = [f"--max-memory {format_size(goal.max_memory)}"] if goal.max_memory else []
        limits += [f"--max-latency {format_time(goal.max_latency)}"] if goal.max_latency else []
        return f"Nothing fits in {' and '.join(limits)}, so the recipe is empty."
    nothing = "Nothing that the budget had room for" if summary.get("untried") else "Nothing"
    return f"{nothing} was measurably better than the model as it is, so the recipe is empty."


def _figures(run: Run, before: Result, after: Result) -> Table:
    sides = [before] if after is before else [before, after]
    checks = [run.summary.get("baseline_gate"), run.summary.get("gate")][: len(sides)]
    if run.summary.get("coverage", {}).get("float64") == 0:
        checks[0] = None  # The model was its own reference, so an error of 0 would say nothing.
    served = run.result(before.details["memory_result"]).value("requests") or 0
    names = {"latency_mean": "mean latency", "latency_p50": "p50", "latency_p95": "p95"}
    names |= {
        "rss_peak": "peak memory",
        "rss_growth": f"growth in {phrases.count(served, 'request')}",
    }
    names = {name: label for name, label in names.items() if name in before.metrics}
    rows = [
        [label, *(phrases.metric(result, name) for name in names), phrases.error(error)]
        for label, result, accuracy in zip(("before", "after"), sides, checks, strict=False)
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
    memory = f", saves {format_size(entry['saved'])}" if entry["saved"] > noise.MEMORY_NOISE else ""
    if entry.get("uncached"):
        memory += f", caches {format_size(entry['uncached'])} less"
    doubt = ", inconclusive" if entry["verdict"] == "inconclusive" else ""
    return phrases.speedup(entry) + doubt + memory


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
    """What the table of trades shows is not repeated."""
    summary, traded = run.summary, [trial.change for trial in trades(run)]
    by_reason: dict[str, list[str]] = {}
    for entry in summary.get("rejected", []):
        # A run of the first release has no codes, and is shown by its reasons alone.
        code, name = entry.get("reason_code"), format_knobs(entry["knobs"])
        if code in _LINES and entry["knobs"] in traded:
            continue
        if code in ("slower", "inconclusive"):
            name += f" ({entry['speedup']:.2f}x)"
        by_reason.setdefault(_LINES.get(code, entry["reason"]), []).append(name)
    if untried := summary.get("untried"):
        by_reason["not tried within the budget"] = [format_knobs(knobs) for knobs in untried]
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
