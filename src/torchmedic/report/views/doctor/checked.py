"""How far was it checked? The counts stand beside the headline, and the rest is here."""

from torchmedic.records.run import Run
from torchmedic.report import phrases
from torchmedic.report.coverage import explain_coverage
from torchmedic.report.scores import score_method
from torchmedic.report.view import Block, Text
from torchmedic.report.views.doctor.headline import assurance


def blocks(run: Run) -> list[Block]:
    lines = explain_coverage(run)
    lines[1:1] = _errors(run) + _gradients(run)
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


def _gradients(run: Run) -> list[str]:
    summary = run.summary
    check = summary.get("gate") or summary.get("baseline_gate")
    if not (summary.get("train") and check):
        return []
    error = run.result(check).value("gradient_error")
    if error is None:
        return ["No module's gradients could be compared."]
    side = "with the recipe" if summary.get("gate") else "as the model is"
    return [
        "Each module's gradients were compared with float64, on the first two inputs. The worst "
        f"error is {phrases.error(error)} {side}."
    ]
