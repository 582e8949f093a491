"""What an operator is. Each file beside this one defines a family of them, as `OPERATORS`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from torchmedic.catalog import modules
from torchmedic.core.errors import unknown
from torchmedic.workloads.workload import Workload

# Plain data. `input` is the first input's shape; a size per dimension is a number or a list.
Params = dict[str, Any]


@dataclass(frozen=True)
class Layer:
    """A class of `torch.nn` or a function of _layers.py, and the shapes of its inputs."""

    kind: str
    options: dict[str, Any]
    shapes: list[list[int]]
    # How many indices into the dimension `dim` are its last input.
    indices: int = 0


@dataclass(frozen=True)
class Work:
    """What one forward pass must do at the least."""

    # The elements of the inputs, the weights and the output, each of which is touched once.
    elements: int
    # Two for each multiply-add. None where memory sets the pace, and not arithmetic.
    flops: int | None = None


@dataclass(frozen=True)
class Operator:
    name: str
    # The layer of a real model that `defaults` are taken from.
    source: str
    defaults: Params
    make: Callable[[Params], Layer]
    work: Callable[[Params], Work]
    # A small, valid and preferably awkward configuration, with every key of `defaults`.
    sample: Callable[[Random], Params]
    # How many dimensions the input may have.
    ranks: Sequence[int] = range(1, 9)

    def params(self, given: Mapping[str, Any]) -> Params:
        for name in given.keys() - self.defaults.keys():
            raise unknown(f"parameter of {self.name}:", name, self.defaults)
        return self.defaults | dict(given)

    def workload(self, given: Mapping[str, Any], seed: int = 0, train: bool = False) -> Workload:
        params = {"operator": self.name} | self.params(given)
        target = f"{__name__}:build"
        return Workload(target, params=params, seed=seed, label=self.name, raw=True, train=train)


def show_value(value: Any) -> str:
    """As --param takes it."""
    if isinstance(value, list | tuple):
        return "x".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def show_params(params: Params) -> str:
    return " ".join(f"{name}={show_value(value)}" for name, value in params.items())


@functools.cache
def all_operators() -> dict[str, Operator]:
    return {one.name: one for family in modules(__name__) for one in family.OPERATORS}


def get_operator(name: str) -> Operator:
    if name not in all_operators():
        raise unknown("operator", name, all_operators())
    return all_operators()[name]


def build(operator: str, **given: Any) -> tuple[Any, ...]:
    """The target of every operator's workload. Values come from torch's global generator."""
    from torchmedic.catalog.operators._layers import make

    found = get_operator(operator)
    return make(**vars(found.make(found.params(given))))
