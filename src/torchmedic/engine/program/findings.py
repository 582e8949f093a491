"""The findings on a recorded program, its models' among them, as shares of the whole."""

from collections.abc import Iterator, Sequence

from torchmedic.catalog.rules import diagnose
from torchmedic.records.evidence import Evidence
from torchmedic.records.program import Program
from torchmedic.records.run import Finding

# A cure is worth an edit if it spares this share of the program's time, or of its memory.
LEAST_GAIN = 0.1
# Or this share of its time after the imports, and these seconds: a short trial run is mostly
# imports, and the real one is not.
_LEAST_WORKING_GAIN, _LEAST_SECONDS = 0.3, 0.1


def judge(program: Program, of_models: Sequence[Finding], is_growing: bool) -> list[Finding]:
    """Wrong answers first, and then by gain. The accuracy check's findings have no cost."""
    own = [f for f in diagnose(Evidence(program=program)) if _is_worthwhile(f, program, is_growing)]
    faults = [found for found in of_models if "cost" not in found.evidence]
    costs = [found for found in of_models if "cost" in found.evidence]
    worthwhile = own + [
        found
        for found in _in_whole(costs, program)
        if _is_worthwhile(found, program, is_growing) and not _is_explained(found, own)
    ]
    return faults + sorted(worthwhile, key=lambda found: -found.priority)


def _in_whole(findings: Sequence[Finding], program: Program) -> Iterator[Finding]:
    models = {model.name: model for model in program.models}
    for found in findings:
        model, cost = models[found.evidence["model"]], found.evidence["cost"]
        part = model.forward_seconds / program.seconds
        time = found.evidence["time_share"] * part
        found.evidence["gain"] *= part
        cost["share"] = max(time, cost["bytes"] / program.peak if program.peak else cost["share"])
        if time:
            what, newline, fix = found.message.partition("\n")
            what = what.replace("% of the time", "% of a request")
            found.message = f"{what} It costs {time:.0%} of the program's time.{newline}{fix}"
        yield found


def _is_worthwhile(found: Finding, program: Program, is_growing: bool) -> bool:
    size, seconds = found.evidence["cost"]["bytes"], found.evidence["gain"] * program.seconds
    if found.evidence["wrong"] or (size and (is_growing or size >= LEAST_GAIN * program.peak)):
        return True
    in_longer_runs = max(_LEAST_WORKING_GAIN * program.working, _LEAST_SECONDS)
    return bool(seconds >= min(LEAST_GAIN * program.seconds, in_longer_runs))


def _is_explained(found: Finding, causes: Sequence[Finding]) -> bool:
    """Calls that are too small, too wide or short of cores show symptoms that go with the cause."""
    evidence = found.evidence
    if evidence.get("cure") or evidence["wrong"] or evidence["cost"]["bytes"]:
        return False
    on_model = (cause for cause in causes if cause.evidence.get("model") == evidence["model"])
    return any(cause.evidence.get("cure") for cause in on_model)
