"""What do I do now? The steps in the order of their gain, and then what another run might add."""

import shlex

from torchmedic.catalog.knobs import active, all_knobs
from torchmedic.records.run import Finding, Knobs, Run, format_knobs
from torchmedic.report import phrases
from torchmedic.report.generation import refused_for_its_text
from torchmedic.report.prospects import prospects
from torchmedic.report.scores import suggested_flags
from torchmedic.report.view import Block, Step, Steps, Text
from torchmedic.report.views.doctor.headline import adds_nothing, outcome_of, server_setup
from torchmedic.report.views.doctor.search import describe_gain

NEEDS_NO_RECIPE = "Start your command through torchmedic. It needs no edit, and no recipe:"
_FIX = "\nFix: "


def blocks(run: Run) -> list[Block]:
    assert run.recipe is not None
    knobs = run.recipe["knobs"]
    timing = outcome_of(run).timing
    gain = 1 - 1 / timing.speedup if timing else 0.0
    return around(run, knobs, _delivery_steps(run, knobs), further(run), gain)


def around(
    run: Run, knobs: Knobs, delivery: list[Step], advice: list[str], gain: float
) -> list[Block]:
    """The whole section, given the steps that deliver the recipe and the time that it spares."""
    recipe = _install_steps(knobs) + delivery if delivery else []
    if knobs and "workers" in run.summary:
        recipe.append(Step(f"Give your server {server_setup(run, outcome_of(run).after)}."))
    found = edits(run)
    needed = [_edit_step(finding) for finding in found if finding.priority > gain]
    needed += recipe + [_edit_step(finding) for finding in found if finding.priority <= gain]
    lines = ["After a change to your code, run the doctor again."] if found else []
    if not needed and not knobs:
        lines.append("The recipe changes nothing, so there is nothing to apply.")
    return [Steps("", needed), Text("", lines + advice)]


def _delivery_steps(run: Run, knobs: Knobs) -> list[Step]:
    if adds_nothing(run):
        optimize = Step("Or, in your code:", ["model = torchmedic.optimize(model)"])
        return [Step(NEEDS_NO_RECIPE, ["torchmedic run -- python your_script.py"], optimize)]
    path, found = str(run.summary["recipe"]), []
    process = active(knobs, process=True)
    if knobs.keys() - process.keys():
        code = ["import torchmedic", f"model = torchmedic.apply(model, {path!r})"]
        found.append(Step("In your code, apply the recipe once the model is loaded:", code))
    if run.summary["environment"]:
        found.append(_start_step(run, process, path))
    return found


def _install_steps(knobs: Knobs) -> list[Step]:
    known = all_knobs()
    return [
        Step(f"Install what {name}={value} needs, wherever the model will run:", [command])
        for name, value in knobs.items()
        if name in known and (command := known[name].install_command(value))
    ]


def _start_step(run: Run, process: Knobs, path: str) -> Step:
    names = phrases.listed([f"{name}={value}" for name, value in process.items()])
    variables = [f"ENV {k}={shlex.quote(text)}" for k, text in run.summary["environment"].items()]
    return Step(
        f"Start your program through torchmedic, since {names} must be set before Python starts:",
        [f"torchmedic run {shlex.quote(path)} -- python your_script.py"],
        Step("In a Dockerfile, this can take the place of that command:", variables),
    )


def edits(run: Run) -> list[Finding]:
    """Those that need a change to the user's code, which they give on a second line."""
    found = [finding for finding in run.findings if _FIX in finding.message]
    return sorted(found, key=lambda finding: -finding.priority)


def _edit_step(finding: Finding) -> Step:
    change = finding.message.partition(_FIX)[2].partition(". ")[0].removesuffix(".")
    where = f" at {line}" if (line := finding.evidence.get("line")) else ""
    text = f"Change your code{where} ({finding.rule}): {change}."
    return Step(text, finding.evidence.get("code", []))


def further(run: Run) -> list[str]:
    """What another run, with other flags, would probably add."""
    lines = [
        f"With --allow {','.join(entry['allow'])}, {format_knobs(entry['knobs'])} could be added. "
        f"On top of this recipe it measured {describe_gain(entry)}. Its error was not checked."
        for entry in run.summary.get("also", [])
    ]
    lines += filter(None, [refused_for_its_text(run)])
    lines += suggested_flags(run) + prospects(run)
    if untried := run.summary.get("untried"):
        changes = phrases.count(len(untried), "more change")
        lines.append(f"A larger --budget would try {changes}; --verbose lists the whole search.")
    return lines
