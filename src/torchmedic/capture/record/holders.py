"""Finds the variable of the user's that holds the most of autograd's graphs."""

import sys
from collections import deque
from collections.abc import Iterator
from itertools import islice
from traceback import walk_stack
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor

from torchmedic.capture.record.sources import is_users

# The search runs inside the program, so it is kept short.
_DEPTH, _MOST_ITEMS, _MOST_OBJECTS, _MOST_NODES = 4, 64, 2000, 5000


def largest_holder() -> tuple[str, str] | None:
    """The function that has the variable, and a name such as `losses` or `self.history`."""
    sizes: dict[tuple[str, str], int] = {}
    for frame, _ in walk_stack(sys._getframe()):
        code = frame.f_code
        if not is_users(code.co_filename):
            continue
        used = {name: frame.f_globals.get(name) for name in code.co_names}
        for variable, value in (used | dict(frame.f_locals)).items():
            nodes: dict[str, list[Any]] = {}
            for name, held in islice(_contents(variable, value, _DEPTH), _MOST_OBJECTS):
                if issubclass(type(held), Tensor) and held.grad_fn:
                    nodes.setdefault(name, []).append(held.grad_fn)
            sizes |= {(code.co_qualname, name): _graph_size(ends) for name, ends in nodes.items()}
    return max(sizes, key=sizes.__getitem__, default=None)


def _contents(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """Only through built-in containers and attributes, so that none of the program's code runs."""
    yield name, value
    kind = type(value)
    if not depth or issubclass(kind, Tensor | type | ModuleType | FunctionType):
        return
    children: Any = ()
    if kind in (list, tuple, deque):
        children = ((name, item) for item in reversed(value))
    elif issubclass(kind, dict):
        children = ((name, item) for item in reversed(dict.values(value)))
    elif kind.__dictoffset__:
        attributes = object.__getattribute__(value, "__dict__")
        children = ((f"{name}.{key}", item) for key, item in reversed(attributes.items()))
    for path, child in list(islice(children, _MOST_ITEMS)):
        yield from _contents(path, child, depth - 1)


def _graph_size(waiting: list[Any]) -> int:
    seen: set[Any] = set()
    while waiting and len(seen) < _MOST_NODES:
        if (node := waiting.pop()) and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
    return len(seen)
