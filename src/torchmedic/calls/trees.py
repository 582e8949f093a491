"""Tensors inside the containers that models take and return."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn


def _is_record(value: Any) -> bool:
    """A dataclass or another plain object that may keep tensors in its attributes."""
    opaque = (type, nn.Module, ModuleType, FunctionType)
    return hasattr(value, "__dict__") and not isinstance(value, opaque)


def _children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, tuple | list):
        return list(enumerate(value))
    if isinstance(value, Mapping):
        return list(value.items())
    if _is_record(value):
        return [item for item in vars(value).items() if not item[0].startswith("__")]
    slots = getattr(type(value), "__dataclass_fields__", ())
    return [(name, getattr(value, name)) for name in slots]


def leaves(value: Any, path: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each tensor and each other childless value, with its path, such as `.logits` or `.0`."""
    children = [] if isinstance(value, Tensor) or id(value) in above else _children(value)
    if not children:
        yield path, value
    for key, child in children:
        yield from leaves(child, f"{path}.{key}", (*above, id(value)))


def tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, Tensor)]


def map_tensors(change: Callable[[Tensor], Any], value: Any, above: tuple[int, ...] = ()) -> Any:
    """`value` with `change` applied to each tensor. A container is copied only if it changes."""
    if isinstance(value, Tensor):
        return change(value)
    old = [] if id(value) in above else _children(value)
    new = [(key, map_tensors(change, child, (*above, id(value)))) for key, child in old]
    if all(a[1] is b[1] for a, b in zip(old, new, strict=True)):
        return value
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))([child for _, child in new])
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return dict(new)
    result = copy.copy(value)
    for key, child in new:
        if isinstance(result, MutableMapping):
            result[key] = child
        else:
            object.__setattr__(result, key, child)
    return result
