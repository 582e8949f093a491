"""What did I gain? The figures before and after, and what the recipe does for them."""

from torchmedic.catalog.knobs import all_knobs
from torchmedic.core.units import digits
from torchmedic.records.run import Result, Run
from torchmedic.report import phrases
from torchmedic.report.generation import speed_blocks
from torchmedic.report.scores import trade_blocks
from torchmedic.report.view import Block, Table, Text
from torchmedic.report.views.doctor.headline import outcome_of, server_setup

# The layers that one row of exceptions names. The recipe has them all.
_MOST_NAMES = 4
_EXCEPTIONS = [
    ("rewrite", False, "left as they are"),
    ("output", "contiguous", "output made contiguous"),
]


def blocks(run: Run) -> list[Block]:
    _, after, timing = outcome = outcome_of(run)
    sides = outcome.sides
    figures = (
        _serving(run, list(sides.items())) if "workers" in run.summary else _figures(run, sides)
    )
    method = _load(run)
    if timing:
        pairs = phrases.count(timing.launches, "pair")
        kind = "forked processes" if after.details.get("forked") else "processes"
        method.append(f"Before and after took turns on the same requests, in {pairs} of {kind}.")
    return [figures, *speed_blocks(sides), Text("", method), _recipe(run), *trade_blocks(run)]


def _figures(run: Run, sides: dict[str, Result]) -> Table:
    before = sides["before"]
    served = run.result(before.details["memory_result"]).value("requests") or 0
    trains = run.summary.get("train")
    names = {
        "latency_mean": "time per step" if trains else "mean latency",
        "latency_p50": "p50",
        "latency_p95": "p95",
        "rss_peak": "peak memory",
        "rss_growth": f"growth in {phrases.count(served, 'step' if trains else 'request')}",
    }
    names = {name: label for name, label in names.items() if name in before.metrics}
    rows = [
        [label, *(phrases.metric(result, name) for name in names)]
        for label, result in sides.items()
    ]
    return Table("", ["", *names.values()], rows)


def _serving(run: Run, sides: list[tuple[str, Result]]) -> Table:
    """The confirmed sides, and then the other set-ups from their one launch."""
    shown = [(result.knobs, result.params) for _, result in sides]
    for result in map(run.result, run.summary.get("splits", [])):
        if result.status == "ok" and (result.knobs, result.params) not in shown:
            sides.append(("tuned" if result.knobs.keys() - {"threads"} else "as it is", result))
    rows = [
        [
            label,
            server_setup(run, result),
            digits(result.value("throughput") or 0),
            *(phrases.metric(result, name) for name in ("latency_p50", "latency_p99")),
            *(phrases.metric(result, name) for name in ("latency_max", "pss_total")),
        ]
        for label, result in sides
    ]
    return Table("", ["", "", "requests/s", "p50", "p99", "slowest", "total PSS"], rows)


def _recipe(run: Run) -> Table:
    assert run.recipe is not None
    rows = [[f"{name}={value}", _effect(name)] for name, value in run.recipe["knobs"].items()]
    for key, value, what in _EXCEPTIONS:
        names = [name for name, layer in run.recipe["layers"].items() if layer.get(key) == value]
        if names:
            rows.append([what, phrases.listed(names, _MOST_NAMES)])
    return Table("The recipe", [], rows)


def _effect(name: str) -> str:
    """The first sentence of the knob's page. A later release may have saved a knob of its own."""
    knob = all_knobs().get(name)
    return " ".join(knob.doc.partition("\n\n")[0].split()) if knob else ""


def _load(run: Run) -> list[str]:
    summary = run.summary
    if summary.get("train"):
        return [
            "A step here is a forward and a backward pass, without the optimizer. The profile "
            "covers the forward pass."
        ]
    if "callers" not in summary:
        return []
    at_once = summary["at_once"]
    text = f"The model was called from {summary['callers']} threads"
    if at_once == 1:
        return [f"{text}, one call at a time."]
    return [f"{text}, {at_once} calls at a time. A latency includes the wait for a core."]
