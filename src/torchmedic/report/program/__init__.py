"""The report on a command: where its time goes, and then each of its models."""

from collections.abc import Callable
from dataclasses import replace

from torchmedic.core.records import Run
from torchmedic.report.program import doctor, models, time
from torchmedic.report.view import Block, Heading, View, section


def view(run: Run, view_of_model: Callable[[Run], View]) -> View:
    """`view_of_model` is the command's own view, which knows of one model only."""
    title = f"{run.command} -- {run.summary['program']['name']}"
    parts = models.runs(run)
    left_out = section("Not measured", [models.left_out(run)])
    if not (parts and run.complete) and (run.command == "doctor" or not parts):
        conclusion = "The program was recorded, but the run ended early."
        found = [*section("Where the time goes", time.blocks(run)), *left_out]
        return View(title, conclusion, [*found, *section("Findings", [models.findings(run)])])
    if run.command == "doctor":
        return doctor.view(run, title, parts)
    views = {name: view_of_model(part) for name, part in parts.items()}
    blocks: list[Block] = section("Where the time goes", time.blocks(run))
    for own in views.values():
        blocks += [Heading(own.title), *own.blocks]
    conclusion = " ".join(f"{name}: {own.conclusion}" for name, own in views.items())
    return replace(
        next(iter(views.values())), title=title, conclusion=conclusion, blocks=blocks + left_out
    )
