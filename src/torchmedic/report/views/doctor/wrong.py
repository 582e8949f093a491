"""What was wrong? The findings, and where the time and the memory go."""

from dataclasses import replace

from torchmedic.records.run import Run
from torchmedic.report import phrases
from torchmedic.report.causes import causes
from torchmedic.report.view import Block, Text

_MOST_FINDINGS = 4
_ALL_CLEAR = (
    "None of the faults that torchmedic looks for in a model was found. For those in the program "
    "around it, run torchmedic doctor -- COMMAND."
)


def blocks(run: Run) -> list[Block]:
    if run.findings:
        found: Block = replace(phrases.findings(run.findings, _MOST_FINDINGS), title="")
    elif run.summary.get("observed"):
        found = Text("", [_ALL_CLEAR])
    else:
        found = Text("", [])
    return [found, *causes(run)]
