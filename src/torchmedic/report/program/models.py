"""The models of a recorded program: the run of each, and those that have none."""

from dataclasses import replace

from torchmedic.records.run import Finding, Run
from torchmedic.report import phrases
from torchmedic.report.view import Table, Text

_MOST_LEFT_OUT = 6
# Models with this share of the models' time are missed enough for the headline to say so.
_NOTABLE_SHARE = 0.1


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


def unmeasured(run: Run) -> str:
    """A sentence for the headline, or nothing."""
    program = run.summary["program"]
    seconds = program["time"]["models"]
    names = [name for name, facts in program["models"].items() if "run" not in facts]
    share = sum(seconds[name] for name in names) / sum(seconds.values())
    if share < _NOTABLE_SHARE:
        return ""
    which = phrases.listed(names) if len(names) < _MOST_LEFT_OUT else f"{len(names)} models"
    return f"Not measured: {which}, with {share:.0%} of the models' time."


def left_out(run: Run) -> Text:
    lines = []
    for name, facts in run.summary["program"]["models"].items():
        if why := facts.get("left_out"):
            line = f"Not measured: {why}." if name in why else f"{name} is not measured: {why}."
            lines.append(f"{line} What would help: {facts['hint']}." if facts["hint"] else line)
    if more := lines[_MOST_LEFT_OUT:]:
        lines[_MOST_LEFT_OUT:] = [f"Nor are {len(more)} more, which --json FILE names."]
    return Text("", lines)


def findings(run: Run) -> Table:
    """Where there are several models, a finding on one of them has its name."""
    found = run.findings
    if len(run.summary["program"]["models"]) > 1:
        found = [_with_model(finding) for finding in found]
    return replace(phrases.findings(found), title="")


def _with_model(finding: Finding) -> Finding:
    name = finding.evidence.get("model", "")
    if name in finding.message:
        return finding
    return replace(finding, message=f"in {name}, {finding.message}")
