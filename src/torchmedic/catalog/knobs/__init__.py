"""What a knob is. Each subclass in a file beside this one is one, and documents it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, Literal

from torchmedic.catalog import instances
from torchmedic.core.errors import TorchmedicError, Unavailable, unknown

if TYPE_CHECKING:
    from torchmedic.records.model_info import ModelInfo
    from torchmedic.records.run import Knobs, Value

# What a knob acts on: the type or format of the weights, the model's graph, the heap, or the
# runtime that takes the place of both torch and the graph.
Group = Literal["storage", "layers", "memory", "runtime", "other"]

# The permissions under which a variant may give other answers.
LOSSY = ("lossy", "pad")


class Knob:
    """One setting. A subclass overrides only what applies to it."""

    name: str
    choices: tuple[str, ...] = ()
    # How values beyond `choices` are written: the `counts`, or what `parse_other` reads.
    forms: tuple[str, ...] = ()
    counts = range(0)
    # The word after `--allow` without which the doctor may pick no value but the default.
    allow: str | None = None
    # A process setting is delivered by `run`, any other by `apply`.
    process: bool = False
    in_recipes: bool = True
    # Knobs are listed in this order.
    order: int = 100
    # Knobs of more promise are tried first. One of none waits for a finding or for --budget.
    promise: int = 0
    group: Group = "other"
    # False for a knob that changes only where memory comes from, and so no kernel and no result.
    changes_numbers: bool = True
    # Whether a model can train under it, where it is set as users set it, without `apply`.
    can_train: bool = False
    # The values that a layer's own `precision` may have under it, the narrowest first.
    precisions: tuple[str, ...] = ()
    # The value that turns off a part of torch which may itself be wrong, and that part's name.
    bypass: tuple[Value, str] | None = None

    @property
    def doc(self) -> str:
        return inspect.getdoc(self) or ""

    @property
    def default(self) -> Value | None:
        """The value that changes nothing; None where the caller's environment decides."""
        return self.choices[0] if self.choices else None

    def parse(self, value: object) -> Value:
        if isinstance(value, bool):
            value = "on" if value else "off"
        text = str(value).strip().lower()
        spellings = {choice.replace("-", "_"): choice for choice in self.choices}
        parsed = spellings.get(text.replace("-", "_")) or self.parse_other(text)
        if parsed is None:
            raise unknown(f"value for {self.name}:", value, self.choices + self.forms)
        return parsed

    def parse_other(self, text: str) -> Value | None:
        return count(text, self.counts)

    def environment(self, value: Value, base: Mapping[str, str]) -> dict[str, str]:
        """The variables that a process needs on top of `base`. May raise `Unavailable`."""
        return {}

    def install_command(self, value: Value) -> str | None:
        """What installs the software that `value` needs on the machine that serves the model."""
        return None

    def read_back(self, value: Value) -> str | None:
        """Why this process does not run under a process setting; None if it does."""
        return None

    def propose(self, info: ModelInfo) -> list[Value]:
        """The values that are worth the doctor's time on this model, likeliest first."""
        return []

    def conflicts(self, value: Value) -> tuple[str, ...]:
        """The knobs and groups that the doctor does not combine with `value`. One side will do."""
        return ()

    def suits_training(self, value: Value) -> bool:
        """Whether a recipe for a model that trains may hold `value`."""
        return self.process

    def setup_time(self, value: Value) -> float:
        """Roughly the seconds that the knob's set-up takes, where a search must plan for that."""
        return 0

    def permission(self, value: Value, info: ModelInfo) -> str | None:
        """The word after `--allow` without which the doctor may not pick `value`."""
        return None if value == self.default else self.allow


def count(text: str, allowed: range = range(1, 2**31)) -> int | None:
    digits = text.isascii() and text.isdigit() and len(text) < 12
    return int(text) if digits and int(text) in allowed else None


@functools.cache
def all_knobs() -> dict[str, Knob]:
    knobs = sorted(instances(Knob), key=lambda knob: (knob.order, knob.name))
    return {knob.name: knob for knob in knobs}


def get_knob(name: str) -> Knob:
    if name not in all_knobs():
        raise unknown("knob", name, all_knobs())
    return all_knobs()[name]


def parse_knobs(values: Mapping[str, Any], in_recipe: bool = False) -> Knobs:
    for name in values:
        if in_recipe and not get_knob(name).in_recipes:
            raise TorchmedicError(f"the knob {name!r} is for bench and check, not for recipes")
    return {name: get_knob(name).parse(value) for name, value in values.items()}


def active(knobs: Knobs, process: bool | None = None) -> Knobs:
    """The values that change something, in catalogue order; only one kind if `process` is set."""
    return {
        name: knobs[name]
        for name, knob in all_knobs().items()
        if knobs.get(name, knob.default) != knob.default and process in (None, knob.process)
    }


def suits_training(knobs: Knobs) -> bool:
    return all(get_knob(name).suits_training(value) for name, value in active(knobs).items())


def needing(knobs: Knobs, info: ModelInfo, permissions: Collection[str]) -> Knobs:
    """The values that need one of these permissions."""
    return {
        name: value
        for name, value in active(knobs).items()
        if get_knob(name).permission(value, info) in permissions
    }


def environment(knobs: Knobs, base: Mapping[str, str]) -> dict[str, str]:
    """The variables that deliver the process settings in `knobs` on top of `base`."""
    added: dict[str, str] = {}
    for name, value in active(knobs, process=True).items():
        added |= get_knob(name).environment(value, {**base, **added})
    return added


def require_in_effect(knobs: Knobs) -> None:
    problems = [
        f"{name}={value} is not in effect: {problem}"
        for name, value in knobs.items()
        if (problem := get_knob(name).read_back(value))
    ]
    if problems:
        raise Unavailable("; ".join(problems))
