"""What the accuracy check covered, in plain sentences."""

from dataclasses import fields

from torchmedic.core.coverage import Coverage
from torchmedic.core.records import Result, Run
from torchmedic.core.shapes import is_companion
from torchmedic.report.phrases import count


def describe_coverage(run: Run) -> list[str]:
    """Empty for a run that does not say. If nothing is verified, the one sentence says why."""
    saved = run.summary.get("coverage")
    if not saved:
        return []
    covered = Coverage(**{f.name: saved[f.name] for f in fields(Coverage) if f.name in saved})
    if covered.unverified:
        return [f"Not verified: {covered.explain_unverified()}."]
    lines = [f"{_inputs(covered)} {_depth(covered)}"]
    if covered.empty:
        lines.append(f"On {covered.empty} of those inputs the output is empty, and proves nothing.")
    lines += _ranges(covered, run.summary.get("inputs", []), timed=run.command != "check")
    if run.summary.get("gate"):
        lines += _tolerated(run.result(run.summary["gate"]))
    return lines


def _inputs(covered: Coverage) -> str:
    checked, given = covered.real_calls_checked, covered.real_calls
    parts = []
    if checked < given:
        parts.append(f"{checked} of your {given} requests (the extremes, then a random sample)")
    elif given:
        parts.append("your request" if given == 1 else f"all your {given} requests")
    if covered.probes:
        parts.append(count(covered.probes, "generated input"))
    padded = f", {covered.padded} of them with padding" if covered.padded else ""
    advice = "" if given else "; --data adds real ones"
    return f"Checked on {' and '.join(parts)}{padded}{advice}."


def _depth(covered: Coverage) -> str:
    total = covered.real_calls_checked + covered.probes

    def share(number: int) -> str:
        return "all" if number == total else str(number or "none")

    return (
        f"All were compared with your model, {share(covered.float64)} with float64, "
        f"and {share(covered.layers)} layer by layer."
    )


def _ranges(covered: Coverage, inputs: list[str], timed: bool) -> list[str]:
    def name(number: int, dim: int) -> str:
        keyword, equals, _ = inputs[number].partition("=")
        return f"{keyword if equals else f'input {number}'}.shape[{dim}]"

    lines = []
    named = [[name(*place) for place in group] for group in covered.tied]
    # That a mask has the size of its input goes without saying.
    named = [group for group in named if sum(not is_companion(each) for each in group) > 1]
    if named:
        groups = "; ".join(" = ".join(group) for group in named)
        why = "the model refuses other sizes" if covered.refused_unequal else "no input has others"
        lines.append(f"Verified only where {groups}: {why}.")
    if timed and covered.timed_tied:
        also = " The check tried unequal sizes too." if covered.unequal else ""
        lines.append(f"Timed requests give equal ranges the same size.{also}")
    return lines


def _tolerated(result: Result) -> list[str]:
    """The differences that a passing variant has beyond the error of its floats."""
    lines, probes = [], result.details.get("probes", [])
    if integers := result.details.get("integers"):
        total, mismatched = integers["total"], integers["mismatched"]
        ties = "; the others are near ties, as every layer is right" if mismatched else ""
        lines.append(f"{total - mismatched:,} of {total:,} integer outputs agree{ties}.")
    if masked := max((probe.get("masked_error", 0) for probe in probes), default=0):
        lines.append(f"Masked positions do not count; the error there is up to {masked:.1e}.")
    if any(probe.get("reordered") for probe in probes):
        lines.append("Rows with tied scores may come in another order.")
    return lines
