"""The models of a recorded program: the run of each, and those that have none."""

from dataclasses import replace

from torchmedic.core.records import Run
from torchmedic.report import phrases
from torchmedic.report.view import Table, Text

_MOST_LEFT_OUT = 6


def runs(run: Run) -> dict[str, Run]:
    """For each model that was measured, the run that it would have had as the only target."""
    return {
        name: replace(
            run,
            results=[result for result in run.results if result.workload == name],
            findings=[found for found in run.findings if found.evidence.get("model") == name],
            **facts["run"],
        )
        for name, facts in run.summary["program"]["models"].items()
        if "run" in facts
    }


def left_out(run: Run) -> Text:
    lines = []
    for name, facts in run.summary["program"]["models"].items():
        if why := facts.get("left_out"):
            line = f"{name} is left as it is: {why}."
            lines.append(f"{line} To change that, {facts['hint']}." if facts["hint"] else line)
    if more := lines[_MOST_LEFT_OUT:]:
        lines[_MOST_LEFT_OUT:] = [f"So are {len(more)} more, which --json FILE names."]
    return Text("", lines)


def findings(run: Run) -> Table:
    return replace(phrases.findings(run.findings), title="")
