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


def select(
    operation: Operation, families: Sequence[str], wanted: str | None, lean: bool
) -> type[Kernel]:
    """The kernel named `wanted` if it can be had, or else the likeliest to be fastest.

    `families` come in order of preference, and torch's last. `lean` rules out those that take much
    more memory than the weight does.
    """
    kinds = [k for family in (*families, "torch") for k in all_kernels() if k.family == family]
    named = [kind for kind in kinds if kind.name == wanted]
    kinds = [kind for kind in kinds if not (lean and kind.grows_weights)]
    for kind in named:
        if kind.supports(operation):
            return kind
    for family in *families, "torch":
        able = [kind for kind in kinds if kind.family == family and kind.supports(operation)]
        best = max(able, key=lambda kind: kind.preference(operation), default=None)
        if best and best.preference(operation) > 0:
            return best
    raise AssertionError("torch's kernel takes any operation")
