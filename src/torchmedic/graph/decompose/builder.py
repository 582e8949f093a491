"""What the rules of this package are written with.

A rule has the signature of the torch function that it stands for, after the builder. A call that
does not fit that signature, or for which the rule raises `Decline`, is left to torch.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from torchmedic.graph.interpreter import NUMBER_FUNCTIONS
from torchmedic.graph.ir import Graph, Meta, Node
from torchmedic.graph.options import Options
from torchmedic.graph.weights import Copies
from torchmedic.kernels.native.executor import FLOATS, REDUCTIONS
from torchmedic.kernels.operation import Activation

Rule = TypeVar("Rule", bound=Callable[..., Any])
RULES: dict[str, Callable[..., Any]] = {}
HALVES = (torch.bfloat16, torch.float16)
# The executor computes on these in 64 bits, and drops the upper ones from the result.
NARROW_INTEGERS = (torch.int32, torch.uint8)
# For these functions, that is what torch gets by dropping them from the operands.
_WRAPPING = ("add", "sub", "mul", "and", "or")


class Decline(Exception):
    pass


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def require(condition: object) -> None:
    if not condition:
        raise Decline


def is_tensor(value: Any) -> bool:
    return type(value) is Node and value.is_tensor


def is_integer(value: Any) -> bool:
    return type(traced(value)) is int and is_number(value)


def is_number(value: Any) -> bool:
    number = traced(value)
    return isinstance(number, float) or (isinstance(number, int) and fits(number, torch.int64))


def fits(value: Any, dtype: torch.dtype) -> bool:
    """Whether an integer type holds a tensor's values, or a number that never changes."""
    if type(value) is Node:
        return value.is_tensor and torch.promote_types(value.meta.dtype, dtype) is dtype
    return bool(torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max)


def is_float(value: Any) -> bool:
    if is_tensor(value):
        return bool(value.meta.dtype.is_floating_point)
    return isinstance(traced(value), float)


def traced(number: Any) -> Any:
    return number.meta if type(number) is Node else number


def dimension(dim: Any, rank: int) -> int:
    require(type(dim) is int and -rank <= dim < rank)
    return int(dim % rank)


def integers(given: tuple[Any, ...]) -> tuple[Any, ...]:
    """Sizes or dimensions that may come one by one, or as a sequence."""
    values = tuple(given[0]) if len(given) == 1 and isinstance(given[0], tuple | list) else given
    require(all(map(is_integer, values)))
    return values


def stored(dtype: torch.dtype) -> torch.dtype:
    """The type in which the executor holds a result that torch would give in `dtype`."""
    return torch.float32 if dtype in FLOATS else dtype


class Builder:
    def __init__(self, graph: Graph, options: Options, copies: Copies) -> None:
        self.graph, self.options, self.copies = graph, options, copies
        self.add = graph.add
        self.takes_halves = any(
            node.op in ("input", "constant") and node.is_tensor and node.meta.dtype in HALVES
            for node in graph.nodes
        )

    @property
    def result(self) -> Meta:
        """Of the node that is being replaced."""
        return self.graph.current.meta  # type: ignore[no-any-return]

    @property
    def name(self) -> str:
        return self.graph.current.name.removesuffix("_")

    def size(self, tensor: Node, dim: int) -> Any:
        if tensor.op == "constant":
            return tensor.meta.shape[dim]
        return self.add("size", tensor, dim, meta=tensor.meta.shape[dim])

    def sizes(self, tensor: Node, start: int = 0, stop: int | None = None) -> list[Any]:
        return [self.size(tensor, dim) for dim in range(tensor.meta.rank)[start:stop]]

    def number(self, name: str, *operands: Any) -> Any:
        value = NUMBER_FUNCTIONS[f"number_{name}"](*map(traced, operands))
        if Node not in map(type, operands):
            return value
        return self.add(f"number_{name}", *operands, meta=value)

    def check(self, name: str, left: Any, right: Any, holds: bool = True) -> None:
        if Node in (type(left), type(right)):
            self.add(f"check_{name}", left, right, holds, meta=None)

    def fixed(self, number: Any) -> Any:
        """The number as it was traced, which the graph then insists on."""
        self.check("eq", number, traced(number))
        return traced(number)

    def elementwise(
        self,
        function: str,
        *inputs: Any,
        meta: Meta | None = None,
        activation: Activation | None = None,
        sized_as: Node | None = None,
    ) -> Node:
        """The input `sized_as` must not be broadcast, nor one that the Python wrote to."""
        require(all(is_tensor(each) or is_number(each) for each in inputs))
        meta, current = meta or self.result, self.graph.current
        # As in `integers.lt_(0.5)`.
        require(meta.dtype in (*FLOATS, torch.bool) or not any(map(is_float, inputs)))
        if meta.dtype in NARROW_INTEGERS and function not in _WRAPPING:
            require(all(fits(each, meta.dtype) for each in inputs))
        sized_as = current.args[0] if current.writes else sized_as
        kwargs = {"sized_as": inputs.index(sized_as)} if sized_as in inputs else {}
        return self.add(function, *inputs, meta=meta, activation=activation, kwargs=kwargs)

    def cast(self, tensor: Node, dtype: torch.dtype) -> Node:
        if stored(tensor.meta.dtype) == stored(dtype):
            return tensor
        return self.add("copy", tensor, meta=tensor.meta._replace(dtype=dtype))

    def rounded(self, value: Any, dtype: torch.dtype) -> Node:
        """Unlike `cast`, this keeps no more bits than `dtype` has."""
        if not is_tensor(value):
            return self.add("full", dtype, value, meta=Meta(dtype, (), ()))
        meta = value.meta._replace(dtype=dtype)
        return self.add("arrange", value, dtype, *meta.order, meta=meta)

    def reduce(self, name: str, tensor: Node, dims: Iterable[int], keepdim: bool) -> Node:
        bits = sum(1 << dim for dim in dims)
        require(bits and 0 not in tensor.meta.shape)
        return self.add("reduce", REDUCTIONS.index(name), tensor, bits, keepdim)

    def slice(
        self, tensor: Node, dim: int, start: Any = None, stop: Any = None, step: Any = 1
    ) -> Node:
        require(all(edge is None or is_integer(edge) for edge in (start, stop, step)))
        return self.add("slice", tensor, dim, start, stop, step)

    def unsqueeze(self, tensor: Node, dim: int, rank: int) -> Node:
        return self.add("permute", tensor, *range(dim), -1, *range(dim, rank))
