"""Python's attribute look-up, with a guard on each place that it looked."""

import inspect
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import nn

from torchmedic.runtime.guards import MISSING, Guards
from torchmedic.runtime.tracing.standins import Untraceable

_ORDINARY_LOOKUPS = (object.__getattribute__, SimpleNamespace.__getattribute__)


def read_attribute(guards: Guards, owner: Any, name: str) -> Any:
    """The attribute, or MISSING. A property is returned as it is, for the caller to trace."""
    if type(owner) is ModuleType:
        found = guards.item(vars(owner), name)
        if found is MISSING and "__getattr__" in vars(owner):
            raise Untraceable(f"{owner.__name__}.{name} is computed on demand")
        return found
    if isinstance(owner, type):
        return _bind(guards, owner, name, None)

    kind = guards.type_of(owner)
    if kind.__getattribute__ not in _ORDINARY_LOOKUPS or not hasattr(owner, "__dict__"):
        raise Untraceable(f"it reads {name} of a {kind.__name__}")
    in_class = _bind(guards, kind, name, owner)
    if isinstance(in_class, property):
        return in_class
    if name in vars(owner):
        return guards.item(vars(owner), name)
    fallback = getattr(kind, "__getattr__", None)
    if in_class is MISSING and fallback is nn.Module.__getattr__:
        # nn.Module keeps each name in one place only, so the other places need no guard.
        for table in ("_parameters", "_buffers", "_modules"):
            if name in vars(owner)[table]:
                return guards.item(guards.item(vars(owner), table), name)
        for table in ("_parameters", "_buffers", "_modules"):
            guards.item(guards.item(vars(owner), table), name)
    elif in_class is MISSING and fallback is not None:
        raise Untraceable(f"{kind.__name__} computes {name} in __getattr__")
    guards.item(vars(owner), name)
    return in_class


def static_attribute(kind: type, name: str) -> Any:
    """A class's attribute as it is stored, or MISSING.

    Within a user's program, `capture` puts descriptors in place of the methods that it watches.
    """
    found = inspect.getattr_static(kind, name, MISSING)
    is_watched = type(found).__module__.startswith("torchmedic.capture.")
    return found.__wrapped__ if is_watched else found


def read_from_super(guards: Guards, kind: type, owner: Any, name: str) -> Any:
    parents = type(owner).__mro__
    for parent in parents[parents.index(kind) + 1 :]:
        if name in vars(parent):
            return _bind(guards, parent, name, owner)
    return MISSING


def _bind(guards: Guards, kind: type, name: str, instance: Any) -> Any:
    """A class's attribute, as seen from `instance` or, for None, from the class."""
    found = static_attribute(kind, name)
    if isinstance(found, classmethod):
        return found.__get__(None, kind)
    known = isinstance(found, (FunctionType, staticmethod, property))
    if hasattr(type(found), "__get__") and not known:
        raise Untraceable(f"it reads the descriptor {kind.__name__}.{name}")
    value = guards.attribute(kind, name)
    if isinstance(found, FunctionType) and instance is not None:
        return MethodType(found, instance)
    return value
