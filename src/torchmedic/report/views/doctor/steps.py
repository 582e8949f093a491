"""What do I do now? Steps that are all needed, and then what another run might add."""

import shlex

from torchmedic.catalog.knobs import all_knobs
from torchmedic.records.run import Knobs, Run, format_knobs
from torchmedic.report import phrases
from torchmedic.report.generation import refused_for_its_text
from torchmedic.report.prospects import prospects
from torchmedic.report.scores import suggested_flags
from torchmedic.report.view import Block, Step, Steps, Text
from torchmedic.report.views.doctor.outcome import outcome_of, server_setup
from torchmedic.report.views.doctor.search import describe_gain


def blocks(run: Run) -> list[Block]:
    assert run.recipe is not None
    knobs = run.recipe["knobs"]
    return around(run, knobs, _delivery_steps(run, knobs), further(run))


def around(run: Run, knobs: Knobs, delivery: list[Step], advice: list[str]) -> list[Block]:
    """The whole section, given the steps that bring the recipe to a model or to a program."""
    needed = _install_steps(knobs) + delivery
    if knobs and "workers" in run.summary:
        needed.append(Step(f"Give your server {server_setup(run, outcome_of(run).after)}."))
    needed += _edit_steps(run)
    nothing = [] if needed else ["The recipe is empty, so there is nothing to apply."]
    return [Steps("", needed), Text("", nothing + advice)]


def _delivery_steps(run: Run, knobs: Knobs) -> list[Step]:
    path, found = str(run.summary["recipe"]), []
    if knobs.keys() - _process_settings(knobs).keys():
        code = ["import torchmedic", f"model = torchmedic.apply(model, {path!r})"]
        found.append(Step("In your code, apply the recipe once the model is loaded:", code))
    if run.summary["environment"]:
        found.append(_start_step(run, knobs, path))
    return found


def _process_settings(knobs: Knobs) -> Knobs:
    known = all_knobs()
    return {name: value for name, value in knobs.items() if name in known and known[name].process}


def _install_steps(knobs: Knobs) -> list[Step]:
    known = all_knobs()
    return [
        Step(f"Install what {name}={value} needs, wherever the model will run:", [command])
        for name, value in knobs.items()
        if name in known and (command := known[name].install_command(value))
    ]


def _start_step(run: Run, knobs: Knobs, path: str) -> Step:
    names = phrases.listed([f"{name}={value}" for name, value in _process_settings(knobs).items()])
    variables = [f"{name}={shlex.quote(text)}" for name, text in run.summary["environment"].items()]
    return Step(
        f"Start your program through torchmedic, since {names} must be set before Python starts:",
        [f"torchmedic run {shlex.quote(path)} -- python your_script.py"],
        Step("In a Dockerfile, this can take the place of that command:", _env_lines(variables)),
    )


def _env_lines(variables: list[str]) -> list[str]:
    return [f"ENV {variable}" for variable in variables]


def _edit_steps(run: Run) -> list[Step]:
    """A finding that needs a change to the user's code gives it on a second line."""
    rules = dict.fromkeys(finding.rule for finding in run.findings if "\nFix" in finding.message)
    if not rules:
        return []
    return [
        Step(
            f"Change your code as shown above under {phrases.listed(list(rules))}, which no recipe "
            "can do for you. Then run the doctor again."
        )
    ]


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
