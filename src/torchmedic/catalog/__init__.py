"""Knobs, rules, operators and studies: one file each, found by discovery.

The parent process imports these files, so they import torch only inside functions.
"""

import importlib
import pkgutil
from typing import Any


def discover(package: str, attribute: str) -> list[Any]:
    """`attribute` of each public module in `package`, in the order of the modules' names."""
    found = pkgutil.iter_modules(importlib.import_module(package).__path__)
    names = sorted(module.name for module in found if not module.name.startswith("_"))
    return [getattr(importlib.import_module(f"{package}.{name}"), attribute) for name in names]
