"""The doctor's report, which answers four questions in order. Each has a file here."""

from torchmedic.records.run import Run
from torchmedic.report import phrases
from torchmedic.report.kinds import side_by_side
from torchmedic.report.view import Text, View, section
from torchmedic.report.views.doctor import checked, gain, headline, search, steps, wrong


def view(run: Run) -> View:
    if len(run.summary.get("kinds", ())) > 1:
        return side_by_side(run)
    title = phrases.title(run)
    if run.recipe is None:
        conclusion = "The run ended early. Nothing was confirmed, and no recipe was written."
        return View(title, conclusion, [phrases.findings(run.findings), Text("", run.notes)])
    blocks = [
        *section("What you gain", gain.blocks(run)),
        *section("What was wrong", wrong.blocks(run)),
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
