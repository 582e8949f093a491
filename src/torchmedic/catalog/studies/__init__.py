"""What a study is. Each file beside this one defines one, as `STUDY`, and documents it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchmedic.catalog import modules
from torchmedic.catalog.knobs import count
from torchmedic.core.errors import TorchmedicError, unknown
from torchmedic.records.bench_case import BenchCase

# Takes what was typed or passed from Python, and the flag to blame.
Parser = Callable[[Any, str], Any]
Values = dict[str, Any]


@dataclass(frozen=True)
class Option:
    """A study's own flag. One without a `metavar` is a switch."""

    name: str
    help: str
    metavar: str = ""
    default: Any = None
    parse: Parser = lambda value, flag: bool(value)


@dataclass(frozen=True)
class Study:
    name: str
    summary: str
    # From the options' values, with `quick`, `train` and `seed`.
    cases: Callable[[Values], list[BenchCase]]
    options: Sequence[Option] = ()
    # The defaults under --quick, and those of flags that all commands share.
    quick: Values = field(default_factory=dict)
    shared: Values = field(default_factory=dict)
    trains: bool = False

    def values(self, given: Mapping[str, Any], quick: bool) -> Values:
        values = {o.name: o.default for o in self.options} | (self.quick if quick else {})
        values |= given
        for option in self.options:
            if values[option.name] is not None:
                values[option.name] = option.parse(values[option.name], flag_of(option.name))
        return values


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def size(value: Any, flag: str) -> int:
    parsed = count(str(value).strip().replace("_", ""))
    if parsed is None:
        raise TorchmedicError(f"{flag} {value!r} is not a size", "give a whole number of 1 or more")
    return parsed


def one_of(*choices: str) -> Parser:
    def parse(value: Any, flag: str) -> str:
        name = str(value).strip().lower().replace("-", "_")
        if name not in choices:
            raise unknown(f"value for {flag}:", value, choices)
        return name

    return parse


def several(parse: Parser) -> Parser:
    """For a list, or for values with commas between them."""

    def parse_all(value: Any, flag: str) -> list[Any]:
        parts = value if isinstance(value, list | tuple) and value else str(value).split(",")
        return list(dict.fromkeys(parse(part, flag) for part in parts))

    return parse_all


@functools.cache
def all_studies() -> dict[str, Study]:
    return {module.STUDY.name: module.STUDY for module in modules(__name__)}
