"""Rules for functions of single elements, and for reductions."""

import math
from typing import Any

import torch

from torchmedic.graph.decompose.builder import (
    HALVES,
    NARROW_INTEGERS,
    Builder,
    dimension,
    integers,
    is_float,
    is_number,
    is_tensor,
    require,
    rule,
    traced,
)
from torchmedic.graph.ir import Node
from torchmedic.kernels.native.executor import FLOATS, REDUCTIONS, TYPES
from torchmedic.kernels.operation import Activation

RELU, TANH, SIGMOID, SILU = map(Activation, ("relu", "tanh", "sigmoid", "silu"))
_REDUCED = (*FLOATS, torch.int64)


@rule("add", "sub", "rsub")
def _add(b: Builder, input: Any, other: Any, alpha: Any = 1) -> Node:
    require(type(alpha) is int and alpha == 1)
    if b.name == "rsub":
        return b.elementwise("sub", other, input)
    return b.elementwise(b.name, input, other)


@rule("mul", "minimum", "maximum")
def _binary(b: Builder, input: Any, other: Any) -> Node:
    return b.elementwise(b.name, input, other)


def _example(value: Any) -> Any:
    """What torch promotes as it does `value`."""
    if is_tensor(value):
        return torch.empty([0] * value.meta.rank, dtype=value.meta.dtype, device="cpu")
    return traced(value)


@rule("eq", "ne", "lt", "le", "gt", "ge")
def _compare(b: Builder, input: Any, other: Any) -> Node:
    """torch compares in the operands' common type, so that a float16 of 0.1 equals 0.1."""
    require(b.result.dtype is torch.bool and (is_tensor(other) or is_number(other)))
    common = torch.result_type(_example(input), _example(other))
    if common in (*HALVES, *NARROW_INTEGERS):
        input, other = b.rounded(input, common), b.rounded(other, common)
    if b.name in ("gt", "ge"):
        return b.elementwise("lt" if b.name == "gt" else "le", other, input)
    return b.elementwise(b.name, input, other)


@rule("div", "true_divide", "floor_divide")
def _divide(b: Builder, input: Any, other: Any, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode is None and b.name != "floor_divide":
        return b.elementwise("div", input, other)
    require(rounding_mode != "trunc" and b.result.dtype is torch.int64)
    return b.elementwise("floor_divide", input, other)


@rule("reciprocal", "__rdiv__")
def _reciprocal(b: Builder, input: Node, other: Any = None) -> Node:
    inverse = b.elementwise("div", 1.0, input)
    return inverse if other is None else b.elementwise("mul", inverse, other)


@rule("addcmul")
def _addcmul(b: Builder, input: Node, tensor1: Node, tensor2: Node) -> Node:
    require(b.result.dtype in FLOATS)
    return b.elementwise("multiply_add", tensor1, tensor2, input)


@rule("bitwise_and", "bitwise_or", "logical_and", "logical_or")
def _logic(b: Builder, input: Any, other: Any) -> Node:
    if b.name.startswith("logical"):
        require(b.result.dtype is torch.bool and not b.graph.current.writes)
        input, other = (b.cast(each, torch.bool) for each in (input, other))
    return b.elementwise(b.name.partition("_")[2], input, other)


@rule("bitwise_not", "logical_not")
def _not(b: Builder, input: Node) -> Node:
    require(b.result.dtype is torch.bool)
    return b.elementwise("eq", input, 0)


@rule("neg")
def _negate(b: Builder, input: Node) -> Node:
    return b.elementwise("mul", input, -1)


@rule("abs", "sqrt", "exp", "sin", "cos")
def _unary(b: Builder, input: Node) -> Node:
    return b.elementwise(b.name, input)


@rule("rsqrt")
def _rsqrt(b: Builder, input: Node) -> Node:
    return b.elementwise("div", 1.0, b.elementwise("sqrt", input))


@rule("pow", "square")
def _power(b: Builder, input: Any, exponent: Any = 2) -> Node:
    require(is_tensor(input) and type(exponent) in (int, float) and exponent in (2, 3, 0.5, -0.5))
    if abs(exponent) == 0.5:
        return _rsqrt(b, input) if exponent < 0 else b.elementwise("sqrt", input)
    square = b.elementwise("mul", input, input)
    return square if exponent == 2 else b.elementwise("mul", square, input)


@rule("where")
def _where(b: Builder, condition: Node, input: Any, other: Any) -> Node:
    is_function = not hasattr(b.graph.current.target, "__objclass__")
    require(is_function)
    return b.elementwise("where", condition, input, other)


@rule("masked_fill")
def _masked_fill(b: Builder, input: Node, mask: Node, value: Any) -> Node:
    require(is_float(input) or not is_float(value))
    return b.elementwise("where", mask, value, input)


@rule("clamp", "clip", "clamp_min")
def _clamp(b: Builder, input: Node, min: Any = None, max: Any = None) -> Node:
    limits = -math.inf if min is None else min, math.inf if max is None else max
    if is_float(input) and all(type(each) in (int, float) and each == each for each in limits):
        return _activate(b, input, Activation("hardtanh", tuple(map(float, limits))))
    require(None in (min, max) or not b.graph.current.writes)
    result = input if min is None else b.elementwise("maximum", input, min)
    return result if max is None else b.elementwise("minimum", result, max)


def _activate(b: Builder, input: Node, activation: Activation) -> Node:
    require(b.result.dtype in FLOATS)
    return b.elementwise("copy", input, activation=activation)


@rule("relu", "sigmoid", "tanh", "silu", "hardswish", "hardsigmoid")
def _activation(b: Builder, input: Node) -> Node:
    return _activate(b, input, Activation(b.name))


@rule("hardtanh")
def _hardtanh(b: Builder, input: Node, min_val: Any = -1, max_val: Any = 1) -> Node:
    require(is_float(input))
    return _clamp(b, input, min_val, max_val)


@rule("relu6")
def _relu6(b: Builder, input: Node) -> Node:
    return _clamp(b, input, 0, 6)


@rule("leaky_relu")
def _leaky_relu(b: Builder, input: Node, negative_slope: Any = 0.01) -> Node:
    return _activate(b, input, Activation("leaky_relu", (float(b.fixed(negative_slope)),)))


@rule("gelu")
def _gelu(b: Builder, input: Node, approximate: str = "none") -> Node:
    return _activate(b, input, Activation("gelu", algorithm=approximate))


@rule(*REDUCTIONS)
def _reduce(
    b: Builder, input: Node, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Node:
    rank = input.meta.rank
    dims = range(rank) if dim is None else [dimension(each, rank) for each in integers((dim,))]
    require(b.result.dtype in ((torch.bool,) if b.name in ("all", "any") else _REDUCED))
    return b.reduce(b.name, b.cast(input, b.result.dtype), dims, keepdim)


@rule("min", "max")
def _extreme(b: Builder, input: Node, other: Any = None) -> Node:
    if other is not None:
        require(is_tensor(other))
        return b.elementwise(f"{b.name}imum", input, other)
    require(b.name == "max" and input.meta.dtype in _REDUCED)
    return b.reduce("amax", input, range(input.meta.rank), keepdim=False)


@rule("adaptive_avg_pool1d", "adaptive_avg_pool2d")
def _global_pool(b: Builder, input: Node, output_size: Any) -> Node:
    require(all(size == 1 for size in integers((output_size,))) and is_float(input))
    return b.reduce("mean", input, range(input.meta.rank)[-int(b.name[-2]) :], keepdim=True)


@rule("norm", "linalg_vector_norm")
def _norm(
    b: Builder, input: Node, p: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Node:
    require(p in (2, "fro") and dim is not None and dtype is None)
    dims = [dimension(each, input.meta.rank) for each in integers((dim,))]
    squares = b.elementwise("mul", input, input, meta=input.meta)
    return b.elementwise("sqrt", b.reduce("sum", squares, dims, keepdim))


def along_last(b: Builder, op: str, input: Node, dim: int) -> Node:
    order = list(range(input.meta.rank))
    dim = dimension(dim, len(order))
    if dim == order[-1]:
        return b.add(op, input)
    order[dim], order[-1] = order[-1], order[dim]
    return b.add("permute", b.add(op, b.add("permute", input, *order)), *order)


@rule("cumsum")
def _cumsum(b: Builder, input: Node, dim: int) -> Node:
    require(b.result.dtype is torch.int64)
    return along_last(b, "cumsum", input, dim)


@rule("softmax")
def _softmax(b: Builder, input: Node, dim: int, dtype: Any = None) -> Node:
    require(is_float(input) and 0 not in input.meta.shape)
    return along_last(b, "softmax", input, dim)


@rule("item", "is_nonzero", "__int__", "__index__", "__float__")
def _item(b: Builder, input: Node) -> Node:
    number: Any = b.result
    require(is_number(number) and (type(number) is not float or is_float(input)))
    if type(number) is bool:
        input = b.cast(input, torch.bool)
    kind = torch.float64 if type(traced(number)) is float else torch.int64
    return b.add("item", input, TYPES[kind])
