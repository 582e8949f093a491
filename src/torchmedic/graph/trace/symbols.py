"""The numbers that a traced call gets for sizes. Arithmetic on them is written into the graph.

Whatever needs a plain number, such as `range` or a branch, gets one, and the graph a check that it
is still the same. torch's functions take these because they are `SymInt` and `SymFloat`.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch

from torchmedic.graph.interpreter import COMPARISONS, NUMBER_FUNCTIONS
from torchmedic.graph.ir import Graph, Node

_MAX_INTEGER = 2**62
_MAX_POWER = 4


class Numbers:
    """Makes the symbols of one trace."""

    def __init__(self, graph: Graph) -> None:
        # None once the trace has ended. A symbol that a cache has kept is then a plain number.
        self.graph: Graph | None = graph

    def symbol(self, node: Node) -> Any:
        return (SymbolicFloat if isinstance(node.meta, float) else SymbolicInt)(self, node)

    def compute(self, op: str, *operands: Any) -> Any:
        value = NUMBER_FUNCTIONS[op](*map(traced_value, operands))
        if self.graph is None:
            return value
        return self.symbol(self.graph.add(op, *map(self.operand, operands), meta=value))

    def check(self, op: str, left: Any, right: Any) -> bool:
        holds: bool = COMPARISONS[op](traced_value(left), traced_value(right))
        is_certain = left is right and type(left) is SymbolicInt  # A float may be NaN.
        if self.graph is not None and not is_certain:
            self.graph.add(op, self.operand(left), self.operand(right), holds, meta=None)
        return holds

    def operand(self, number: Any) -> Any:
        is_ours = is_symbol(number) and number.numbers is self
        return number.ir if is_ours else traced_value(number)


def is_symbol(value: Any) -> bool:
    return type(value) is SymbolicInt or type(value) is SymbolicFloat


def traced_value(number: Any) -> Any:
    return number.ir.meta if is_symbol(number) else number


def fixed(number: Any) -> Any:
    """The plain number. The graph then serves only calls in which it is the same."""
    if is_symbol(number):
        value = number.ir.meta
        number.numbers.check("check_eq", number, value if value == value else number)  # Or NaN.
    return traced_value(number)


def _fits_the_executor(number: Any) -> bool:
    value = traced_value(number)
    return type(value) is float or (type(value) in (int, bool) and abs(value) < _MAX_INTEGER)


def _on_plain_numbers(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Any, /, *others: Any) -> Any:
        if any(isinstance(other, torch.Tensor) for other in others):
            return NotImplemented
        operands = [fixed(self), *map(fixed, others)]
        return function(*(reversed(operands) if reflected else operands))

    return method


def _arithmetic(name: str, reflected: bool) -> Callable[..., Any]:
    otherwise = _on_plain_numbers(getattr(operator, name), reflected)

    def method(self: Any, other: Any) -> Any:
        has_float = float in (type(traced_value(self)), type(traced_value(other)))
        if not _fits_the_executor(other) or (has_float and name in ("floordiv", "mod")):
            return otherwise(self, other)
        operands = (other, self) if reflected else (self, other)
        return self.numbers.compute(f"number_{name}", *operands)

    return method


def _comparison(
    name: str, op: str, swapped: bool = False, negated: bool = False
) -> Callable[..., Any]:
    otherwise = _on_plain_numbers(getattr(operator, name))

    def method(self: Any, other: Any) -> Any:
        if other is None or isinstance(other, str | tuple | list):
            return NotImplemented
        if not _fits_the_executor(other):
            return otherwise(self, other)
        return self.numbers.check(op, *((other, self) if swapped else (self, other))) != negated

    return method


class _Symbol:
    def __init__(self, numbers: Numbers, node: Node) -> None:
        self.numbers, self.ir = numbers, node

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance(size, int)` must hold, as it does in the real call."""
        return type(self.ir.meta)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.ir.meta, name):
            raise AttributeError(name)
        return getattr(fixed(self), name)

    def __bool__(self) -> bool:
        return not self.numbers.check("check_eq", self, 0)

    def __neg__(self: Any) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self

    def __abs__(self: Any) -> Any:
        return -self if self < 0 else self

    def __floor__(self) -> Any:
        return self.numbers.compute("number_floor", self)

    def __ceil__(self) -> Any:
        return -self.numbers.compute("number_floor", -self)

    def __pow__(self: Any, exponent: Any) -> Any:
        if type(self) is SymbolicInt and type(exponent) is int and 0 < exponent <= _MAX_POWER:
            return self if exponent == 1 else self * self ** (exponent - 1)
        return _on_plain_numbers(pow)(self, exponent)

    def __divmod__(self: Any, other: Any) -> Any:
        return self // other, self % other

    def __deepcopy__(self, memo: Any) -> Any:
        return self

    __copy__ = __pos__
    __eq__ = _comparison("eq", "check_eq")
    __ne__ = _comparison("ne", "check_eq", negated=True)
    __lt__ = _comparison("lt", "check_lt")
    __le__ = _comparison("le", "check_le")
    __gt__ = _comparison("gt", "check_lt", swapped=True)
    __ge__ = _comparison("ge", "check_le", swapped=True)


for _name in "add", "sub", "mul", "truediv", "floordiv", "mod":
    setattr(_Symbol, f"__{_name}__", _arithmetic(_name, reflected=False))
    setattr(_Symbol, f"__r{_name}__", _arithmetic(_name, reflected=True))
for _name in "and", "or", "xor", "lshift", "rshift":
    setattr(_Symbol, f"__{_name}__", _on_plain_numbers(getattr(operator, f"__{_name}__")))
for _name in "and", "or", "xor", "lshift", "rshift", "pow":
    setattr(_Symbol, f"__r{_name}__", _on_plain_numbers(getattr(operator, f"__{_name}__"), True))
_PLAIN: list[Any] = [int, float, hash, repr, str, format, round, operator.index]
for _function in _PLAIN:
    setattr(_Symbol, f"__{_function.__name__}__", _on_plain_numbers(_function))


class SymbolicInt(_Symbol, torch.SymInt):
    pass


class SymbolicFloat(_Symbol, torch.SymFloat):
    pass
