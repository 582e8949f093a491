"""The report on a command: where its time goes, and then each of its models."""

from collections.abc import Callable
from dataclasses import replace

from torchmedic.records.run import Run
from torchmedic.report.entries import entries
from torchmedic.report.plots import plots as plots_of_model
from torchmedic.report.program import doctor, models, time
from torchmedic.report.view import Block, Heading, Plot, View, section


def plots(run: Run) -> list[Plot]:
    parts = models.runs(run)
    return [
        replace(plot, title=f"{name}: {plot.title}") if len(parts) > 1 else plot
        for name, part in parts.items()
        for plot in plots_of_model(part, entries(part))
    ]


def view(run: Run, view_of_model: Callable[[Run], View]) -> View:
    """`view_of_model` is the command's own view, which knows of one model only."""
    title = f"{run.command} -- {run.summary['program']['name']}"
    parts = models.runs(run)
    left_out = section("Not measured", [models.left_out(run)])
    blocks: list[Block] = section("Where the time goes", time.blocks(run))
    if not parts:
        conclusion = "The program was recorded, but the run ended early, with no model measured."
        # The error that ended the run says why the one model was not.
        blocks += left_out if len(run.summary["program"]["models"]) > 1 else []
        blocks += section("Findings", [models.findings(run)])
        return View(title, f"{time.minor_share(run)} {conclusion}".lstrip(), blocks)
    if run.command == "doctor":
        return doctor.view(run, title, parts)
    views = {name: view_of_model(part) for name, part in parts.items()}
    for own in views.values():
        blocks += [Heading(own.title), *own.blocks]
    conclusion = " ".join(f"{name}: {own.conclusion}" for name, own in views.items())
    doubts = [note for note in run.notes if note.startswith(("In a batch", "Not probed: how"))]
    conclusion = " ".join([conclusion, *doubts, models.unmeasured(run)]).rstrip()
    first = next(iter(views.values()))
    return replace(first, title=title, conclusion=conclusion, blocks=blocks + left_out)
