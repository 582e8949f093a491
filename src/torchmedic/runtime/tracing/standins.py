"""The objects that a traced function gets in place of tensors, modules and all else."""

import enum
import operator
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import torch
from torch import fx

from torchmedic.runtime.tracing.bytecode import unpacked_count

_CONSTANTS = {
    *(type(None), type(...), bool, int, float, complex, str, range),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
}
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or")
_OTHER_OPERATORS = ("neg", "invert", "eq", "ne", "lt", "le", "gt", "ge", "getitem", "setitem")


class Untraceable(Exception):
    """The function does something that a graph could not repeat."""


def is_constant(value: Any) -> bool:
    """Whether `value` cannot change and leads nowhere, so that it needs no stand-in."""
    return type(value) in _CONSTANTS or issubclass(type(value), enum.Enum)


class Recorder(Protocol):
    """The tracer, as its stand-ins see it."""

    def record(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Symbol": ...
    def attribute(self, owner: Any, name: str) -> Any: ...
    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
    def container_method(self, container: Any, name: str, *args: Any) -> Any: ...
    def message_text(self) -> str: ...


@dataclass
class Held:
    """What a stand-in stands for."""

    tracer: Recorder
    value: Any
    # For a symbol: whether it is known to be a tensor, and not a size or a tuple.
    is_tensor: bool = False


def held(stand_in: Any) -> Held:
    """Ordinary attribute access on a stand-in is traced, so this goes around it."""
    found: Held = object.__getattribute__(stand_in, "_held")
    return found


def _refuses(reason: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any) -> NoReturn:
        raise Untraceable(reason)

    return refuse


class _StandIn:
    __slots__ = ("_held",)

    def __init__(self, tracer: Recorder, value: Any, is_tensor: bool = False) -> None:
        object.__setattr__(self, "_held", Held(tracer, value, is_tensor))

    def __getattribute__(self, name: str) -> Any:
        return held(self).tracer.attribute(self, name)

    __setattr__ = __delattr__ = _refuses("it assigns to an attribute")
    __eq__ = __ne__ = __hash__ = _refuses("it compares objects")
    __repr__ = __str__ = _refuses("it turns an object into text")


class Symbol(_StandIn):
    """A value that the graph computes: a tensor, or a size or tuple that comes from one."""

    __slots__ = ()
    __bool__ = _refuses("it branches on a tensor's values or sizes")
    __len__ = __index__ = __float__ = __contains__ = _refuses("it needs a tensor's size or value")

    def __format__(self, specification: str) -> str:
        return held(self).tracer.message_text()

    def __iter__(self) -> Iterator["Symbol"]:
        caller, tracer = sys._getframe(1), held(self).tracer
        count = unpacked_count(caller.f_code, caller.f_lasti)
        if count is None:
            raise Untraceable("it loops over a tensor or its shape")
        items = tracer.record(unpack, self, count)
        return iter([tracer.record(operator.getitem, items, index) for index in range(count)])


def unpack(iterable: Any, count: int) -> tuple[Any, ...]:
    items = tuple(iterable)
    if len(items) != count:
        raise ValueError(f"expected {count} values to unpack, and got {len(items)}")
    return items


def node_of(symbol: Symbol) -> fx.Node:
    node: fx.Node = held(symbol).value
    return node


def _operator(name: str, reflected: bool = False) -> Callable[..., Symbol]:
    function = getattr(operator, f"__{name}__")

    def method(self: Symbol, *others: Any) -> Symbol:
        operands = (*others, self) if reflected else (self, *others)
        return held(self).tracer.record(function, *operands)

    return method


for _name in _ARITHMETIC:
    setattr(Symbol, f"__{_name}__", _operator(_name))
    setattr(Symbol, f"__i{_name}__", _operator(f"i{_name}"))
    setattr(Symbol, f"__r{_name}__", _operator(_name, reflected=True))
for _name in _OTHER_OPERATORS:
    setattr(Symbol, f"__{_name}__", _operator(_name))


class Reference(_StandIn):
    """An object that outlives the call: a module, a function, a list. It can only be read."""

    __slots__ = ()
    __setitem__ = _refuses("it stores into a container that outlives the call")

    __next__ = _refuses("it advances an iterator that outlives the call")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return held(self).tracer.call(held(self).value, args, kwargs)


def _reader(name: str) -> Callable[..., Any]:
    def method(self: Reference, *args: Any) -> Any:
        return held(self).tracer.container_method(held(self).value, name, *args)

    return method


for _name in ("__len__", "__iter__", "__getitem__", "__contains__", "__bool__"):
    setattr(Reference, _name, _reader(_name))
