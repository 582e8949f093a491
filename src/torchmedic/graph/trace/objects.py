"""The Python objects around a call's tensors: taking them apart, and building them again."""

import itertools
import types
from collections import OrderedDict
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchmedic.calls.layout import is_ordinary, memory_order
from torchmedic.graph.ir import NoGraph
from torchmedic.graph.trace.allowed import is_immutable
from torchmedic.graph.trace.state import c_base
from torchmedic.graph.trace.symbols import is_symbol

_CONSTANTS = {type(None), bool, str, torch.dtype, torch.device}
# These are guarded as state, so a call is known by which of them it gets.
_BY_ADDRESS = (nn.Module, types.FunctionType, types.MethodType)
_BY_IDENTITY = (*_BY_ADDRESS, type, types.BuiltinFunctionType)
# Each part of the arguments costs every call about half a microsecond.
_MAX_PARTS = 4096
# By class: the base whose methods read and write its contents, and whether it has attributes.
_forms: dict[type, tuple[type, bool]] = {}


class TooLarge(NoGraph):
    """It may have taken a while to find that out."""


def _is_tokenizer(kind: type) -> bool:
    """transformers hands `forward` the one that `generate` got, as for `stop_strings`."""
    return any(base.__name__ == "PreTrainedTokenizerBase" for base in kind.__mro__)


def _form(kind: type) -> tuple[type, bool]:
    base = c_base(kind)
    base = tuple if issubclass(base, tuple) else object if base is types.SimpleNamespace else base
    has_slots = any(vars(each).get("__slots__") for each in kind.__mro__)
    is_foreign = hasattr(kind, "__torch_function__") or hasattr(kind, "__del__")
    if base not in (tuple, list, dict, OrderedDict, object) or has_slots or is_foreign:
        raise NoGraph(f"it takes or gives a {kind.__name__}, which a graph cannot stand for")
    form = _forms[kind] = base, bool(kind.__dictoffset__) and kind is not OrderedDict
    return form


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    """With the dimensions that adjoin in memory, which decides whether a `view` raises."""
    order, sizes, strides = memory_order(tensor), tensor.shape, tensor.stride()
    return order, *(strides[a] == strides[b] * sizes[b] for a, b in itertools.pairwise(order))


def parts_of(value: Any) -> tuple[Any, ...]:
    """A bound method is made anew each time, so it is known by what it binds."""
    return (value.__func__, value.__self__) if type(value) is types.MethodType else (value,)


class Flat:
    """A value taken apart. Two with one `key` differ only in their leaves' sizes and values."""

    __slots__ = ("_places", "by_identity", "key", "leaves", "objects")

    def __init__(self, value: Any) -> None:
        self.key: list[Any] = []
        # Tensors, integers and floats.
        self.leaves: list[Any] = []
        self.objects: list[Any] = []
        self.by_identity: list[Any] = []
        self._places: dict[int, int] = {}
        self._add([value])

    def among(self, addresses: set[int]) -> set[int]:
        return addresses.intersection(map(id, self.leaves + self.objects))

    def _add(self, values: Any) -> None:
        key = self.key
        for value in values:
            kind = type(value)
            if kind in _CONSTANTS:
                key.append(value)
            elif kind is int or kind is float:
                key.append(kind)
                self.leaves.append(value)
            elif id(value) in self._places:
                key.append((self._places[id(value)],))
            elif kind is Tensor or kind is nn.Parameter:
                if not is_ordinary(value):
                    raise NoGraph("it takes or gives a tensor that is not dense and on the CPU")
                self._places[id(value)] = len(key)
                self.leaves.append(value)
                layout = value.dim() if value.is_contiguous() else _layout(value)
                key.append((kind, value.dtype, layout, value.requires_grad, not value.__dict__))
            else:
                self._add_object(value, kind)

    def _add_object(self, value: Any, kind: type) -> None:
        if is_symbol(value):
            return
        if kind not in _forms and (
            is_immutable(value) or issubclass(kind, _BY_IDENTITY) or _is_tokenizer(kind)
        ):
            # A key outlives the call, and must not keep a model alive.
            is_held = not (issubclass(kind, _BY_ADDRESS) or _is_tokenizer(kind))
            self.key.append((kind, value) if is_held else (kind, *map(id, parts_of(value))))
            self.by_identity.append(value)
            return
        base, has_attributes = _forms.get(kind) or _form(kind)
        if len(self.key) + (0 if base is object else base.__len__(value)) > _MAX_PARTS:  # type: ignore[attr-defined]
            raise TooLarge("it takes or gives too many objects")
        if base is not tuple:
            self._places[id(value)] = len(self.key)
        self.objects.append(value)
        if base is object:
            self.key.append(kind)
        elif base is tuple or base is list:
            self.key.append((kind, base.__len__(value)))
            self._add(base.__iter__(value))
        else:
            self.key.append((kind, *base.keys(value)))  # type: ignore[attr-defined]
            self._add(base.values(value))  # type: ignore[attr-defined]
        if has_attributes:
            self.key.append(tuple(value.__dict__))
            self._add(value.__dict__.values())


def contents(value: Any) -> tuple[Any, dict[str, Any]]:
    """Shallow copies of an object's items, as a list or a dict, and of its attributes."""
    base: Any
    base, has_attributes = _forms.get(type(value)) or _form(type(value))
    attributes = dict(vars(value)) if has_attributes else {}
    if base in (tuple, list):
        return list(base.__iter__(value)), attributes
    return ({} if base is object else dict(base.items(value))), attributes


class _Step(NamedTuple):
    """Fills the object in `place` from other places. With a `kind`, it makes the object first."""

    place: int
    kind: Any
    base: Any
    items: Any
    attributes: dict[str, int]


class Template:
    """Builds objects like those that it was shown, around other tensors and numbers.

    It starts from `objects` that exist already, such as a call's arguments, and may fill those too.
    """

    def __init__(
        self, objects: Sequence[Any], is_leaf: Callable[[Any], bool], kept: Container[int]
    ) -> None:
        """Objects whose ids are `kept` are used as they are."""
        self.leaves: list[Any] = []
        self._is_leaf, self._kept = is_leaf, kept
        self._places = {id(value): place for place, value in enumerate(objects)}
        self._first = len(objects)
        self._values: list[Any] = []
        self._leaf_places: list[int] = []
        self._steps: list[_Step] = []
        self._open: set[int] = set()

    def add(self, value: Any) -> int:
        """Returns where `build` will have it."""
        if id(value) in self._places:
            return self._places[id(value)]
        if self._is_leaf(value):
            self.leaves.append(value)
            self._leaf_places.append(self._reserve(None))
            if type(value) not in (int, float):
                self._places[id(value)] = self._leaf_places[-1]
            return self._leaf_places[-1]
        if id(value) in self._kept or is_immutable(value):
            return self._reserve(value)
        if id(value) in self._open or isinstance(value, _BY_IDENTITY):
            raise NoGraph(f"it gives a {type(value).__name__} that a graph cannot build")
        self._open.add(id(value))
        items, attributes = self._add_contents(*contents(value))
        self._open.remove(id(value))
        place = self._reserve(None)
        if not isinstance(value, tuple):
            self._places[id(value)] = place
        self._steps.append(_Step(place, type(value), _forms[type(value)][0], items, attributes))
        return place

    def add_changes(self, value: Any, before: tuple[Any, dict[str, Any]]) -> bool:
        """Have `build` store in one of the existing objects what has been stored in `value`."""
        changed: list[Any] = []
        for old, new in zip(before, contents(value), strict=True):
            if isinstance(new, list):
                same = len(old) == len(new) and all(a is b for a, b in zip(old, new, strict=True))
                changed.append(None if same else new)
                continue
            if list(new)[: len(old)] != list(old):
                raise NoGraph("it removes something from an argument")
            changed.append({k: v for k, v in new.items() if k not in old or old[k] is not v})
        items, attributes = changed
        if items is None or items == {}:
            if not attributes:
                return False
            items = {}
        place, base = self._places[id(value)], _forms[type(value)][0]
        self._steps.append(_Step(place, None, base, *self._add_contents(items, attributes)))
        return True

    def _add_contents(self, items: Any, attributes: dict[str, Any]) -> tuple[Any, dict[str, int]]:
        if isinstance(items, list):
            items = [self.add(item) for item in items]
        elif any(map(is_symbol, items)):
            raise NoGraph("it uses a size as a key")
        else:
            items = {key: self.add(item) for key, item in items.items()}
        return items, {name: self.add(item) for name, item in attributes.items()}

    def _reserve(self, value: Any) -> int:
        self._values.append(value)
        return self._first + len(self._values) - 1

    def finish(self) -> None:
        """Let go of what it was shown."""
        del self._is_leaf, self._kept, self._places, self._open, self.leaves

    def build(self, objects: list[Any], leaves: Sequence[Any]) -> list[Any]:
        values = objects + self._values
        for place, leaf in zip(self._leaf_places, leaves, strict=True):
            values[place] = leaf
        for place, kind, base, items, attributes in self._steps:
            if base is tuple and kind:
                parts = [values[item] for item in items]
                values[place] = tuple.__new__(kind, parts) if c_base(kind) is tuple else kind(parts)
            elif kind:
                values[place] = c_base(kind).__new__(kind)
            target = values[place]
            if base is list and type(items) is list:
                list.__setitem__(target, slice(None), [values[item] for item in items])
            elif base is not tuple:
                for key, item in items.items():
                    base.__setitem__(target, key, values[item])
            for name, item in attributes.items():
                target.__dict__[name] = values[item]
        return values
