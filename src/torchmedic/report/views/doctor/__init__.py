"""The doctor's report, which answers four questions in order."""

from dataclasses import replace

from torchmedic.records.run import Run
from torchmedic.report import phrases
from torchmedic.report.causes import causes
from torchmedic.report.kinds import side_by_side
from torchmedic.report.view import Block, Text, View, section
from torchmedic.report.views.doctor import checked, gain, headline, search, steps

_MOST_FINDINGS = 4
_ALL_CLEAR = (
    "None of the faults that torchmedic looks for in a model was found. For those in the program "
    "around it, run torchmedic doctor -- COMMAND."
)


def view(run: Run) -> View:
    if len(run.summary.get("kinds", ())) > 1:
        return side_by_side(run)
    title = phrases.title(run)
    if run.recipe is None:
        conclusion = "The run ended early. Nothing was confirmed, and no recipe was written."
        return View(title, conclusion, [phrases.findings(run.findings), Text("", run.notes)])
    blocks = [
        *section("What you gain", gain.blocks(run)),
        *section("What was wrong", _wrong(run)),
        *section("How far it was checked", checked.blocks(run)),
        *section("What to do now", steps.blocks(run)),
    ]
    return View(
        title,
        headline.conclusion(run),
        blocks,
        assurance=headline.assurance(run),
        details=section("The search", search.blocks(run)),
    )


def _wrong(run: Run) -> list[Block]:
    all_clear = run.summary.get("observed") and not run.findings
    found = replace(phrases.findings(run.findings, _MOST_FINDINGS), title="")
    return [found, Text("", [_ALL_CLEAR] if all_clear else []), *causes(run)]
