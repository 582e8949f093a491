"""The search's details, for --verbose: what each knob adds, and what was left out."""

from typing import Any

from torchmedic.core.units import format_size
from torchmedic.records import noise
from torchmedic.records.run import Run, format_knobs
from torchmedic.report import phrases
from torchmedic.report.view import Block, Table

# Changes that lost for one of these reasons share a row. Any other has its own reason.
_SHARED_REASONS = {
    "slower": "slower",
    "no-gain": "no measurable gain",
    "outdone": "another value was better",
    "redundant": "adds nothing to the rest",
    "inconclusive": "could not be told from noise",
}


def blocks(run: Run) -> list[Block]:
    return [_contributions(run), _left_out(run)]


def describe_gain(entry: dict[str, Any]) -> str:
    parts = [f"{phrases.speedup(entry)} as fast"]
    if entry["verdict"] == "inconclusive":
        parts[0] += ", which may be noise"
    if entry["saved"] > noise.MEMORY_NOISE:
        parts.append(f"the peak of memory is {format_size(entry['saved'])} lower")
    if entry.get("uncached"):
        parts.append(f"oneDNN's kernel caches take {format_size(entry['uncached'])} less memory")
    return "; ".join(parts)


def _contributions(run: Run) -> Table:
    knobs = run.recipe["knobs"] if run.recipe else {}
    rows = [
        [format_knobs({entry["knob"]: knobs[entry["knob"]]}), describe_gain(entry)]
        for entry in run.summary.get("contributions", [])
        if entry["knob"] in knobs
    ]
    return Table("What each knob added, from one launch of the search", [], rows)


def _left_out(run: Run) -> Table:
    by_reason: dict[str, list[str]] = {}
    for entry in run.summary.get("rejected", []):
        # A run of the first release has no codes, and is shown by its reasons alone.
        code, name = entry.get("reason_code"), format_knobs(entry["knobs"])
        if code in ("slower", "inconclusive"):
            name += f" ({entry['speedup']:.2f}x)"
        by_reason.setdefault(_SHARED_REASONS.get(code, entry["reason"]), []).append(name)
    if untried := run.summary.get("untried"):
        by_reason["not tried within the budget"] = [format_knobs(knobs) for knobs in untried]
    rows = [[reason, "\n".join(names)] for reason, names in by_reason.items()]
    return Table("What the search left out", [], rows)
