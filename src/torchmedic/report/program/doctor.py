"""The doctor's report on a command, under the four headings that it has for one model."""

import shlex
from collections.abc import Callable

from torchmedic.core.units import format_time
from torchmedic.records.run import Knobs, Run
from torchmedic.report.causes import causes
from torchmedic.report.program import models, rerun, time
from torchmedic.report.program.time import step_estimate
from torchmedic.report.view import Block, Step, Text, View, filled, section
from torchmedic.report.views.doctor import checked, gain, headline, search, steps
from torchmedic.report.views.doctor.headline import adds_nothing

Parts = dict[str, Run]


def view(run: Run, title: str, parts: Parts) -> View:
    in_models = [f"In {name}, {_lower(headline.conclusion(part))}" for name, part in parts.items()]
    # A model's own figure may be many times that of the program, and then stands further down.
    whole = rerun.sentence(run) or _estimate(run)
    cured = any(part.summary["outcome"] == "cured" for part in parts.values())
    leads = cured or not whole
    gains = [
        Text("", [] if leads else in_models),
        *time.blocks(run),
        *_each(parts, gain.blocks),
        *rerun.blocks(run),
        models.left_out(run),
    ]
    is_growing = (run.summary["program"].get("memory") or {}).get("levels_off") is False
    faults: list[Block] = [
        models.findings(run),
        Text("", _all_clear(run, parts) + time.memory(run)),
    ]
    blocks = [
        *section("What you gain", gains),
        *section("What was wrong", faults + _each(parts, lambda part: causes(part, is_growing))),
        *section("How far it was checked", _each(parts, checked.blocks)),
        *section("What to do now", _steps(run, parts)),
    ]
    assurances = [(name, headline.assurance(part)) for name, part in parts.items()]
    conclusions = [
        _main_cause(run) or time.minor_share(run),
        *(in_models if leads else []),
        whole,
        step_estimate(run),
        models.unmeasured(run),
    ]
    return View(
        title,
        " ".join(filter(None, conclusions)),
        blocks,
        assurance="\n".join(
            f"{name}: {text}" if len(parts) > 1 else text for name, text in assurances
        ),
        details=section("The search", _each(parts, search.blocks)),
    )


def _main_cause(run: Run) -> str:
    """A cause in the user's code whose cure gains more than the recipe."""
    for finding in steps.edits(run)[:1]:
        if finding.priority > 1 - 1 / rerun.speedup(run):
            what = finding.message.partition("\n")[0]
            return f"First change your own code ({finding.rule}): {what}"
    return ""


def _all_clear(run: Run, parts: Parts) -> list[str]:
    if run.findings or not all(part.summary.get("observed") for part in parts.values()):
        return []
    where = " in what was measured" if models.left_out(run).lines else ""
    return [
        f"None of the faults that torchmedic looks for was found{where}, at a size worth curing."
    ]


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
        return f"By estimate, the recipe makes all the work between the program's waits {speed}."
    before, after = format_time(estimate["before"]), format_time(estimate["after"])
    return (
        f"By estimate, the recipe makes the whole program {speed}: {after} in place of {before}, "
        f"with the {format_time(estimate['setup'])} that launching and setting up take."
    )


def _steps(run: Run, parts: Parts) -> list[Block]:
    program, knobs = run.summary["program"], Knobs()
    for part in parts.values():
        knobs |= part.recipe["knobs"] if part.recipe else {}
    delivery = []
    if knobs and rerun.is_advisable(run):
        command = program["name"] + (" ..." if program["has_arguments"] else "")
        text = "Start your command through torchmedic, with no edit to it:"
        line = f"torchmedic run {shlex.quote(str(run.summary['recipe']))} -- {command}"
        if all(map(adds_nothing, parts.values())):
            text, line = steps.NEEDS_NO_RECIPE, f"torchmedic run -- {command}"
        delivery.append(Step(text, [line]))
    lines = rerun.caution(run)
    for name, part in parts.items():
        lines += [f"{name}: {line}" if len(parts) > 1 else line for line in steps.further(part)]
    return steps.around(run, knobs, delivery, lines, 1 - 1 / rerun.speedup(run))
