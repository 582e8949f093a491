"""What `bench` measured. Three studies have a view of their own beside this file."""

from torchmedic.records.run import Run
from torchmedic.report import phrases
from torchmedic.report.view import Block, Text, View
from torchmedic.report.views.bench import denormals, shapes, sparse, times
from torchmedic.report.views.bench.rows import Row, rows_of

_STUDIES = {"shapes": shapes.report, "denormals": denormals.report, "sparse": sparse.report}
_METHODS = {
    "fresh": "fresh launches",
    "forks": "launches forked from one process, which share its address layout",
    "sparse": "launches forked from one process, which share its address layout",
}


def _title(run: Run) -> str:
    summary, threads = run.summary, run.options.get("threads")
    flags = [f" --{name}" for name in ("train", "quick") if summary.get(name)]
    parts = [f"bench {summary.get('what', '')}{''.join(flags)}", f"torch {run.machine['torch']}"]
    parts += [phrases.count(threads, "thread")] if threads else []
    return ", ".join([*parts, run.machine["cpu"]])


def _intervals(rows: list[Row]) -> list[str]:
    kinds = {(r.comparison.launches, r.result.details["method"]) for r in rows if r.comparison}
    return [
        f"Intervals are 95%, over {launches} {_METHODS[method]}."
        if launches > 1
        else "Intervals are 95%, from a single launch: they leave out how launches differ."
        for launches, method in sorted(kinds)
    ]


def _problems(rows: list[Row]) -> list[str]:
    lines = []
    for row in rows:
        result, details = row.result, row.result.details
        if "mismatch" in details:
            lines.append(f"{row.name}: MISMATCH: {details['mismatch']}")
        elif result.status != "ok":
            lines.append(f"{row.name}: {result.status}: {result.reason}")
        elif "unchecked" in details:
            lines.append(f"{row.name}: not checked: {details['unchecked']}")
        elif "caution" in details:
            lines.append(f"{row.name}: right on the input timed, but {details['caution']}")
    return lines


def view(run: Run) -> View:
    rows = rows_of(run)
    conclusion, blocks = "Nothing was measured.", list[Block]()
    if any(row.ok for row in rows):
        conclusion, blocks = _STUDIES.get(run.summary.get("study", ""), times.report)(run, rows)
    if wrong := [row for row in rows if "mismatch" in row.result.details]:
        others = f" and {len(wrong) - 1} more" if wrong[1:] else ""
        conclusion = f"Mismatch: {wrong[0].name}{others}. {conclusion}"
    notes = list(dict.fromkeys([*_intervals(rows), *run.notes]))
    return View(
        _title(run), conclusion, [*blocks, Text("Problems", _problems(rows)), Text("", notes)]
    )
