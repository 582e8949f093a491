"""How far was it checked? The counts stand beside the headline, and the rest is here."""

from torchmedic.records.run import Run
from torchmedic.report import phrases
from torchmedic.report.coverage import explain_coverage
from torchmedic.report.scores import score_method
from torchmedic.report.view import Block, Text
from torchmedic.report.views.doctor.headline import assurance
from torchmedic.report.views.doctor.load import describe_gradients


def blocks(run: Run) -> list[Block]:
    lines = explain_coverage(run)
    lines[1:1] = _errors(run) + describe_gradients(run)
    lines += score_method(run)
    said_above = assurance(run)
    return [Text("", lines + [note for note in run.notes if note not in said_above])]


def _error(run: Run, check: str | None) -> float | None:
    return run.result(check).value("error") if check else None


def _errors(run: Run) -> list[str]:
    sides = {"with the recipe": _error(run, run.summary.get("gate"))}
    # Without a float64 copy the model is its own reference, and its error of 0 would say nothing.
    if run.summary.get("coverage", {}).get("float64") != 0:
        sides["as the model is"] = _error(run, run.summary.get("baseline_gate"))
    errors = [
        f"{phrases.error(error)} {side}" for side, error in sides.items() if error is not None
    ]
    if not errors:
        return []
    return [f"The worst error, relative to the largest output, is {phrases.listed(errors)}."]
