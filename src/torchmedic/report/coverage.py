"""What the accuracy check covered, in plain sentences."""

from dataclasses import fields

from torchmedic.records.coverage import Coverage
from torchmedic.records.run import Result, Run
from torchmedic.report.phrases import count
from torchmedic.workloads.shapes import is_companion


def _coverage(run: Run) -> Coverage | None:
    saved = run.summary.get("coverage")
    if not saved:
        return None
    return Coverage(**{f.name: saved[f.name] for f in fields(Coverage) if f.name in saved})


def summarise_coverage(run: Run) -> str:
    """The counts and what is left unverified, to stand beside a headline."""
    covered = _coverage(run)
    if covered is None:
        return ""
    if covered.unverified:
        return f"Not verified: {covered.explain_unverified()}."
    return " ".join([_inputs(covered), *_gaps(covered, run.summary.get("inputs", []))])


def explain_coverage(run: Run) -> list[str]:
    """What the summary leaves out: what was compared with what, and what was let pass."""
    covered = _coverage(run)
    if covered is None or covered.unverified:
        return []
    has_graph = run.recipe is not None and "graph" in run.recipe["knobs"]
    lines = [_depth(covered, of_the_original=has_graph and not covered.by_layers)]
    if run.command != "check" and covered.timed_tied:
        also = " The check tried unequal sizes too." if covered.unequal else ""
        lines.append(f"In the timed requests, dimensions with the same range had one size.{also}")
    if run.summary.get("gate"):
        lines += _tolerated(run.result(run.summary["gate"]))
    return lines


def describe_coverage(run: Run) -> list[str]:
    """Empty for a run that does not say. If nothing is verified, the one sentence says why."""
    return list(filter(None, [summarise_coverage(run), *explain_coverage(run)]))


def _inputs(covered: Coverage) -> str:
    checked, given = covered.real_calls_checked, covered.real_calls
    probes = count(covered.probes, "generated probe") if covered.probes else "no generated probes"
    if not given:
        return f"Checked on {probes} and no real calls; --data adds real ones."
    if checked < given:
        real = f"{checked} of your {given} real calls (the extremes, then a random sample)"
    else:
        real = "your 1 real call" if given == 1 else f"all your {given} real calls"
    return f"Checked on {real} and {probes}."


def _depth(covered: Coverage, of_the_original: bool) -> str:
    layer = "layer of the model as it is" if of_the_original else "layer"
    total = covered.real_calls_checked + covered.probes

    inputs = count(total, "input")
    if covered.padded:
        inputs += f" ({covered.padded} with padding)"

    def share(number: int) -> str:
        return "all of them" if number == total else f"{number or 'none'} of them"

    return (
        f"The outputs for {inputs} were compared with your own model's, and "
        f"{share(covered.float64)} with a float64 copy's. "
        f"Each {layer} was checked by itself on {share(covered.layers)}."
    )


def _gaps(covered: Coverage, inputs: list[str]) -> list[str]:
    def name(number: int, dim: int) -> str:
        keyword, equals, _ = inputs[number].partition("=")
        return f"{keyword if equals else f'input {number}'}.shape[{dim}]"

    gaps = []
    if covered.by_layers:
        gaps.append(
            "The outputs hardly depend on these inputs, so the model was judged by its inner "
            "layers, each by itself."
        )
    if covered.empty:
        gaps.append(f"On {covered.empty} of those inputs the output is empty, and proves nothing.")
    named = [[name(*place) for place in group] for group in covered.tied]
    # That a mask has the size of its input goes without saying.
    named = [group for group in named if sum(not is_companion(each) for each in group) > 1]
    if named:
        groups = "; ".join(" = ".join(group) for group in named)
        why = "the model refuses other sizes" if covered.refused_unequal else "no input has others"
        gaps.append(f"Verified only where {groups}: {why}.")
    return gaps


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
