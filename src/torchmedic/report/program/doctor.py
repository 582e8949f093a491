"""The doctor's report on a command, under the four headings that it has for one model."""

import shlex
from collections.abc import Callable

from torchmedic.core.units import format_time
from torchmedic.records.run import Knobs, Run
from torchmedic.report.program import models, rerun, time
from torchmedic.report.program.training import step_estimate
from torchmedic.report.view import Block, Step, Text, View, filled, section
from torchmedic.report.views.doctor import checked, gain, headline, search, steps, wrong

Parts = dict[str, Run]


def view(run: Run, title: str, parts: Parts) -> View:
    gains = [
        *time.blocks(run),
        *_each(parts, gain.blocks),
        *rerun.blocks(run),
        models.left_out(run),
    ]
    blocks = [
        *section("What you gain", gains),
        *section("What was wrong", _each(parts, wrong.blocks)),
        *section("How far it was checked", _each(parts, checked.blocks)),
        *section("What to do now", _steps(run, parts)),
    ]
    conclusions = [
        f"In {name}, {_lower(headline.conclusion(part))}" for name, part in parts.items()
    ]
    assurances = [(name, headline.assurance(part)) for name, part in parts.items()]
    conclusions += [
        models.unmeasured(run),
        step_estimate(run),
        rerun.sentence(run) or _estimate(run),
    ]
    return View(
        title,
        " ".join(filter(None, [time.minor_share(run), *conclusions])),
        blocks,
        assurance="\n".join(
            f"{name}: {text}" if len(parts) > 1 else text for name, text in assurances
        ),
        details=section("The search", _each(parts, search.blocks)),
    )


def _lower(sentence: str) -> str:
    return sentence[:1].lower() + sentence[1:]


def _each(parts: Parts, blocks_of: Callable[[Run], list[Block]]) -> list[Block]:
    """Where there are several models, each one's blocks follow its name."""
    blocks: list[Block] = []
    for name, part in parts.items():
        if own := filled(blocks_of(part)):
            blocks += [Text("", [f"For {name}:"]), *own] if len(parts) > 1 else own
    return blocks


def _estimate(run: Run) -> str:
    program = run.summary["program"]
    if not (estimate := program.get("estimate")):
        return ""
    speed = f"{estimate['speedup']:.2f}x as fast"
    if program["stopped"]:
        return f"By estimate, all the work between the program's waits is then {speed}."
    before, after = format_time(estimate["before"]), format_time(estimate["after"])
    return (
        f"By estimate, the whole program is then {speed}: {after} in place of {before}, with the "
        f"{format_time(estimate['setup'])} that launching and rewriting take."
    )


def _steps(run: Run, parts: Parts) -> list[Block]:
    program, knobs = run.summary["program"], Knobs()
    for part in parts.values():
        knobs |= part.recipe["knobs"] if part.recipe else {}
    delivery = []
    if knobs:
        command = program["name"] + (" ..." if program["has_arguments"] else "")
        line = f"torchmedic run {shlex.quote(str(run.summary['recipe']))} -- {command}"
        delivery.append(Step("Start your command through torchmedic, with no edit to it:", [line]))
    lines = list(rerun.caution(run))
    for name, part in parts.items():
        lines += [f"{name}: {line}" if len(parts) > 1 else line for line in steps.further(part)]
    return steps.around(run, knobs, delivery, lines)
