"""What the report adds where the model was called from several threads, or trained."""

from torchmedic.records.run import Run
from torchmedic.report import phrases


def describe_load(run: Run) -> list[str]:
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


def describe_gradients(run: Run) -> list[str]:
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
