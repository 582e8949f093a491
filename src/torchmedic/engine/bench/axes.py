"""The axes of an experiment: `NAME=a,b` from a command line, or a mapping from Python or TOML."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from torchmedic.catalog.knobs import get_knob
from torchmedic.catalog.operators import Operator, show_value
from torchmedic.core.errors import TorchmedicError
from torchmedic.records.run import Knobs

Given = Mapping[str, Any] | Sequence[str] | str
Axes = dict[str, list[Any]]
# Each variant is a live process while it is timed, and each case takes seconds.
MOST_VARIANTS, MOST_CASES = 32, 1000
_SWITCHES = {"true": True, "false": False, "on": True, "off": False}
# A size may be 0 only in these, and only a dimension's number may be negative.
_LEAST = {"padding": 0, "output_padding": 0, "keys": 0, "dim": -8}


def _axes(given: Given, flag: str) -> Axes:
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        words = [given] if isinstance(given, str) else given
        pairs = [word.partition("=")[::2] for word in words]
    axes: Axes = {}
    for name, values in pairs:
        if isinstance(values, str):
            values = [value.strip() for value in values.split(",")]
        values = list(values) if isinstance(values, list | tuple | range) else [values]
        if not name.strip() or not values or "" in values:
            raise TorchmedicError(
                f"{flag} {name!r} lacks a {'value' if name.strip() else 'name'}",
                "write NAME=a,b, where the first value is the baseline",
            )
        axes.setdefault(name.strip(), []).extend(values)
    return axes


def variants(varied: Axes, threads: object) -> list[Knobs]:
    """Each combination of the knobs' values. `threads` is what --threads gave, if anything."""
    if threads and "threads" in varied:
        raise TorchmedicError("--threads fixes what --vary threads varies", "give one of them")
    return grid(varied, MOST_VARIANTS, "variants")


def grid(axes: Axes, most: int, what: str) -> list[dict[str, Any]]:
    """Every combination, beginning with that of the first values."""
    if (total := math.prod(map(len, axes.values()))) > most:
        raise TorchmedicError(
            f"the axes make {total} {what}; the limit is {most}", "split the experiment"
        )
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def parse_vary(given: Given) -> Axes:
    axes = _axes(given, "--vary")
    return {name: list(map(get_knob(name).parse, values)) for name, values in axes.items()}


def _literal(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"[\d.]+(x[\d.]+)+", value):
        return [_literal(part) for part in value.split("x")]
    for kind in (int, float):
        with suppress(ValueError):
            return kind(value) if math.isfinite(float(value)) else value
    return {"true": True, "false": False}.get(value.lower(), value)


def parse_params(given: Given) -> Axes:
    """Numbers, true and false are read as such, and `3x1` as a list."""
    return {name: list(map(_literal, values)) for name, values in _axes(given, "--param").items()}


def checked_param(operator: Operator, name: str, value: Any) -> Any:
    """`value` in the type of the operator's default. torch judges whether they fit together."""
    operator.params({name: value})
    default, least = operator.defaults[name], _LEAST.get(name, 1)
    parts = value if isinstance(value, list | tuple) else [value]
    if isinstance(default, bool):
        value = _SWITCHES.get(str(value).lower(), value)
        valid, wanted = isinstance(value, bool), "true or false"
    elif isinstance(default, str):
        valid, wanted = isinstance(value, str), f"a name, such as {default}"
    elif isinstance(default, float):
        valid = all(type(part) in (int, float) and part > 0 for part in parts)
        wanted = "a number above 0"
    else:
        valid = all(type(part) is int and part >= least for part in parts)
        wanted = f"a whole number of {least} or more"
    if not valid:
        raise TorchmedicError(f"--param {name}={show_value(value)} is not valid", f"give {wanted}")
    return value
