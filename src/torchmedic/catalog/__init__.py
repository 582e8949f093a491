"""Knobs, rules, metrics, operators and studies, each found by its place in a folder.

The parent process imports these files, so they import torch only inside functions.
"""

import importlib
import pkgutil
from types import ModuleType
from typing import TypeVar

_Entry = TypeVar("_Entry")


def modules(package: str) -> list[ModuleType]:
    """The public modules in `package`, in the order of their names."""
    found = pkgutil.iter_modules(importlib.import_module(package).__path__)
    names = sorted(module.name for module in found if not module.name.startswith("_"))
    return [importlib.import_module(f"{package}.{name}") for name in names]


def instances(base: type[_Entry]) -> list[_Entry]:
    """One of each subclass that a public module in the package of `base` defines."""
    return [
        kind()
        for module in modules(base.__module__)
        for kind in vars(module).values()
        if isinstance(kind, type) and issubclass(kind, base) and kind.__module__ == module.__name__
    ]
