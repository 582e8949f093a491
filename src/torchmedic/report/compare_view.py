"""The report of `compare`."""

from torchmedic.core.units import format_size, format_time
from torchmedic.report import phrases
from torchmedic.report.compare import Change, Outcome
from torchmedic.report.view import Block, Table, Text, View, filled

_APART = (
    "Runs taken apart are weaker evidence than interleaved ones: whatever changed on the machine "
    "between them counts as a change here, and the 95% intervals cannot see it. "
    "torchmedic bench --vary interleaves two settings or two torch versions."
)
# Where a key that starts so differs, the runs did other work or did it on other hardware.
_GRAVE = ("cpu", "affinity", "cluster", "threads", "inputs", "workload", "requests", "--")


def view(old: str, new: str, outcome: Outcome) -> View:
    changes, rows = outcome.changes, []
    for index, change in enumerate(changes):
        repeated = index > 0 and changes[index - 1].name == change.name
        rows.append(["" if repeated else change.name, *_cells(change)])
    differences = [[key, *pair] for key, pair in outcome.differences.items()]
    blocks: list[Block] = [
        Table("", ["", "figure", "old", "new", "change", "verdict"], rows),
        Table("No longer runs", [], [list(item) for item in outcome.broken.items()]),
        Table("Not compared", [], [list(item) for item in outcome.unmatched.items()]),
        Table("What differs", ["", "old", "new"], differences),
        Text("", _caveats(outcome)),
    ]
    return View(f"compare {old} {new}", _conclusion(outcome), filled(blocks))


def _percent(ratio: float) -> str:
    return f"{ratio - 1:+.1%}" if ratio < 10 else f"{ratio:.0f}x"


def _change(change: Change) -> str:
    ratio = change.ratio
    if ratio.old <= 0:
        return f"+{format_size(ratio.new)}"
    interval = ratio.low and ratio.high and f" ({_percent(ratio.low)} to {_percent(ratio.high)})"
    return _percent(ratio.new / ratio.old) + (interval or "")


def _cells(change: Change) -> list[str]:
    amount = format_time if change.unit == "s" else format_size
    against_limit = ", FAILS" if change.fails else ", over the limit" if _doubtful(change) else ""
    sides = [amount(change.ratio.old), amount(change.ratio.new)]
    return [change.figure, *sides, _change(change), change.verdict + against_limit]


def _doubtful(change: Change) -> bool:
    return change.over and not change.clear and change.unit == "s"


def _conclusion(outcome: Outcome) -> str:
    changes = outcome.changes
    if not outcome.gated:
        kinds = ("slower", "faster", "larger", "smaller")
        counts = [f"{n} {kind}" for kind in kinds if (n := sum(c.verdict == kind for c in changes))]
        counts += [f"{len(outcome.broken)} no longer running"] if outcome.broken else []
        figures = phrases.count(len(changes), "figure")
        return f"Of {figures}: {', '.join(counts) or 'no clear change'}."
    if not outcome.fails:
        if doubtful := sum(map(_doubtful, changes)):
            return (
                f"The gate passes, but noise leaves {phrases.count(doubtful, 'figure')} over the "
                "limit undecided. A larger --budget narrows the intervals."
            )
        return f"The gate passes on {phrases.count(len(changes), 'figure')}."
    reasons = [f"{name} no longer runs" for name in outcome.broken]
    reasons += [
        f"{c.figure} {_change(c)} for {c.name}; the limit is {100 * (c.limit or 0):g}%"
        for c in changes
        if c.fails
    ]
    more = f" {len(reasons) - 1} more below." if reasons[1:] else ""
    return f"The gate fails: {reasons[0]}.{more}"


def _caveats(outcome: Outcome) -> list[str]:
    lines = []
    if grave := [key for key in outcome.differences if key.startswith(_GRAVE)]:
        lines.append(f"The runs differ in {', '.join(grave)}, which can explain a change alone.")
    if outcome.differences.keys() <= {"host"}:
        lines.append("The runs record the same hardware, versions and settings.")
    ratios = [change.ratio for change in outcome.changes if change.unit == "s"]
    if not all(ratio.alike for ratio in ratios):
        lines.append("The runs served requests of other sizes: give both one --input and --seed.")
    if any(ratio.low and not ratio.launched for ratio in ratios):
        lines.append("An interval from fewer than three launches leaves out how processes differ.")
    return [*lines, _APART]
