"""The doctor's report from a cluster with several kinds of CPU: a column for each."""

from typing import Any

from torchmedic.records.run import Run
from torchmedic.report import phrases
from torchmedic.report.view import Block, Table, Text, View

_FIGURES = {"latency_mean": "mean latency", "rss_peak": "peak memory"}


def _column(run: Run, kind: dict[str, Any]) -> dict[str, str]:
    cells = {"host": kind.get("host", "-")}
    if "error" in kind:
        return cells | {"no recipe": kind["error"]}
    recipe, summary = kind["recipe"], kind["summary"]
    before, after = run.result(recipe["baseline"]), run.result(recipe["candidate"])
    timing = run.comparison(after.id) if after is not before else None
    cells["speed-up"] = phrases.speedup(vars(timing)) if timing else "nothing was confirmed"
    for name, label in _FIGURES.items():
        sides = [before, after] if timing else [before]
        cells[label] = " to ".join(phrases.metric(side, name) for side in sides)
    if accuracy := summary.get("gate") or summary.get("baseline_gate"):
        cells["error"] = phrases.error(run.result(accuracy).value("error"))
    return cells | {"recipe": summary["recipe"]} | {k: str(v) for k, v in recipe["knobs"].items()}


def side_by_side(run: Run) -> View:
    kinds = run.summary["kinds"]
    columns = [_column(run, kind) for kind in kinds]
    labels = dict.fromkeys(label for column in columns for label in column)
    rows = [[label, *(column.get(label, "-") for column in columns)] for label in labels]
    written = sum("error" not in kind for kind in kinds)
    conclusion = f"{written} of {len(kinds)} kinds of CPU got a recipe, which holds for that kind."
    blocks: list[Block] = [Table("", ["", *(kind["cpu"] for kind in kinds)], rows)]
    blocks += [phrases.findings(run.findings), Text("", run.notes)]
    return View(f"doctor {run.summary['target']}", conclusion, blocks)
