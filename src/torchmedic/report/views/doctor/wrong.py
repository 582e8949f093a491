"""What was wrong? The findings, and where the time and the memory go."""

from dataclasses import replace

from torchmedic.records.run import Run
from torchmedic.report import phrases
from torchmedic.report.causes import causes
from torchmedic.report.view import Block, Text

_MOST_FINDINGS = 4


def blocks(run: Run) -> list[Block]:
    if run.findings:
        found: Block = replace(phrases.findings(run.findings, _MOST_FINDINGS), title="")
    elif run.summary.get("observed"):
        found = Text("", ["None of the faults that torchmedic looks for was found."])
    else:
        found = Text("", [])
    return [found, *causes(run)]
