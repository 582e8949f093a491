"""Programs written against a release keep working. Add to released-api.json; never take from it."""

import dataclasses
import inspect
import json
import typing
from pathlib import Path

import pytest
import typer

import torchmedic
from torchmedic.catalog.knobs import get_knob
from torchmedic.cli.app import app

SAVED = Path(__file__).parent / "data" / "released-api.json"
RELEASED = json.loads(SAVED.read_text())
REQUIRED = "required"


def arguments_of(function):
    """The positional names in order, and each argument's default, those of `**options` too."""
    positional, defaults = [], {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            for options in typing.get_args(parameter.annotation):
                defaults |= dict.fromkeys(options.__annotations__, "optional")
            continue
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            positional.append(name)
        required = parameter.default is parameter.empty
        defaults[name] = REQUIRED if required else repr(parameter.default)
    return {"positional": positional, "defaults": defaults}


def flags_of(command):
    """How each flag and argument is used: as a switch, with a value, or with many."""
    uses = {}
    for parameter in command.params:
        use = "switch" if getattr(parameter, "is_flag", False) else "value"
        if parameter.multiple or parameter.nargs != 1:
            use = "values"
        uses |= dict.fromkeys(parameter.opts, use)
    return uses


def fields_of(record):
    return [field.name for field in dataclasses.fields(record)]


@pytest.mark.parametrize("name", RELEASED["functions"])
def test_a_released_function_takes_its_released_arguments(name):
    released, now = RELEASED["functions"][name], arguments_of(getattr(torchmedic, name))
    assert name in torchmedic.__all__
    assert now["positional"][: len(released["positional"])] == released["positional"]
    for argument, default in released["defaults"].items():
        assert argument in now["defaults"]
        assert default in (REQUIRED, now["defaults"][argument])
    added = now["defaults"].keys() - released["defaults"].keys()
    assert [argument for argument in added if now["defaults"][argument] == REQUIRED] == []


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_a_released_command_takes_its_released_flags(name):
    program = typer.main.get_command(app)
    command = program.commands[name] if name else program
    assert flags_of(command).items() >= RELEASED["commands"][name].items()
    required = {p.opts[0] for p in command.params if p.required}
    assert required <= RELEASED["commands"][name].keys()


@pytest.mark.parametrize("name", RELEASED["knobs"])
def test_a_released_knob_takes_its_released_values(name):
    values = RELEASED["knobs"][name]
    assert [get_knob(name).parse(value) for value in values] == values


@pytest.mark.parametrize("name", RELEASED["records"])
def test_a_returned_run_has_its_released_attributes(name):
    from torchmedic.records import run as records

    assert set(fields_of(getattr(records, name))) >= set(RELEASED["records"][name])


def test_the_error_has_a_message_and_a_hint():
    with pytest.raises(torchmedic.TorchmedicError) as caught:
        torchmedic.doctor("demo", goal="latncy")
    assert "latncy" in caught.value.message
    assert "latency" in caught.value.hint
