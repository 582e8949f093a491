"""What a file holds: Python's own containers and values, with these records among them."""

from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from torchmedic.checkpoints.stored import Storage, Stored

# The attributes in which a module keeps its tensors. A state dict's names leave them out.
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")


class StateDict(dict[Any, Any]):
    """With the version of each module, by which `load_state_dict` tells older layouts."""

    _metadata: dict[str, Any]


@dataclass(frozen=True, eq=False)
class TorchValue:
    """Something that only torch can build, such as a sparse tensor or a device.

    `kind` is the name that the file gives it, and `values` are the float tensors within it.
    """

    kind: str
    args: tuple[Any, ...] = ()
    values: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Unbuilt:
    """An object, class or function that only its own code could rebuild."""

    name: str
    parts: dict[Any, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return self.name


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple | set | frozenset):
        return enumerate(value)
    if isinstance(value, Namespace):
        return vars(value).items()
    if isinstance(value, TorchValue):
        return value.values.items()
    if isinstance(value, Unbuilt):
        return [("" if key in _MODULE_TABLES else key, part) for key, part in value.parts.items()]
    return ()


def walk(contents: Any, into_unbuilt: bool = True) -> Iterator[tuple[str, Any]]:
    """Each value at any depth, in the order of the file, named by its keys joined with dots."""
    pending, seen = [("", contents)], set()
    while pending:
        name, value = pending.pop()
        yield name, value
        if id(value) in seen or (isinstance(value, Unbuilt) and not into_unbuilt):
            continue
        if children := [(f"{name}.{key}".strip("."), child) for key, child in _children(value)]:
            seen.add(id(value))
            pending += reversed(children)


def named_tensors(contents: Any, into_unbuilt: bool = True) -> Iterator[Stored]:
    for name, value in walk(contents, into_unbuilt):
        if isinstance(value, np.ndarray):
            storage = Storage(0, value.nbytes, order=value.dtype.str[0], inline=value.tobytes())
            yield Stored(value.dtype.name, value.shape, storage, name=name or "array")
        elif isinstance(value, Stored):
            yield replace(value, name=name or value.name or "tensor")
