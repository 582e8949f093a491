"""Finds the kernels, and picks one for a layer."""

import functools
import importlib
import pkgutil
from collections.abc import Iterator, Sequence

from torchmedic import kernels
from torchmedic.kernels.kernel import Kernel
from torchmedic.kernels.operation import Operation


def _subclasses(parent: type[Kernel]) -> Iterator[type[Kernel]]:
    for child in parent.__subclasses__():
        yield child
        yield from _subclasses(child)


@functools.cache
def all_kernels() -> list[type[Kernel]]:
    for module in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}."):
        importlib.import_module(module.name)
    return [kind for kind in _subclasses(Kernel) if "name" in vars(kind)]


def candidates(operation: Operation, families: Sequence[str]) -> list[type[Kernel]]:
    """The kernels of `families`, then torch's, that support `operation`, the likeliest first."""
    found: list[type[Kernel]] = []
    for family in dict.fromkeys([*families, "torch"]):
        able = [k for k in all_kernels() if k.family == family and k.supports(operation)]
        found += sorted(able, key=lambda kind: -kind.preference(operation))
    return found


def select(
    operation: Operation, families: Sequence[str], wanted: str | None = None
) -> type[Kernel]:
    """The kernel named `wanted` if it is among the candidates, or else the likeliest of them."""
    kinds = candidates(operation, families)
    for kind in kinds:
        if kind.name == wanted:
            return kind
    return next(kind for kind in kinds if kind.preference(operation) > 0)
