"""Rules for the functions that rearrange a tensor, pick from it, or make one."""

import functools
from typing import Any

import torch

from torchmedic.graph.decompose.builder import (
    HALVES,
    NARROW_INTEGERS,
    Builder,
    dimension,
    fits,
    integers,
    is_integer,
    is_number,
    is_tensor,
    require,
    rule,
    stored,
    traced,
)
from torchmedic.graph.ir import Meta, Node
from torchmedic.kernels.native.executor import MAX_OPERANDS, MAX_RANK

# From here on, torch's rounding makes it take some pixels from their neighbours.
_FIRST_INEXACT_FACTOR = 41


@rule("contiguous", "clone", "detach", "cpu", "dropout", "feature_dropout", "alpha_dropout")
def _same(b: Builder, input: Node, *_: Any, **__: Any) -> Node:
    """No native node is ever written to, and its layout is settled where it leaves the executor."""
    return input


@rule(
    "to", "type", "type_as", "float", "half", "bfloat16", "long", "int", "bool", "byte", "as_tensor"
)
def _cast(b: Builder, input: Node, *_: Any, **__: Any) -> Node:
    require(is_tensor(input))
    # A 16-bit model may be computed more exactly. Any other means to lose those bits.
    if b.result.dtype in HALVES and not b.takes_halves:
        return b.rounded(input, b.result.dtype)
    return b.cast(input, b.result.dtype)


@rule("view", "reshape")
def _reshape(b: Builder, input: Node, *sizes: Any, shape: Any = None, size: Any = None) -> Node:
    require(0 not in b.result.shape)
    return b.add(
        "reshape", input, *integers(sizes or (size if shape is None else shape,)), name=b.name
    )


@rule("view_as", "reshape_as")
def _reshape_as(b: Builder, input: Node, other: Node) -> Node:
    return _reshape(b, input, b.sizes(other))


@rule("flatten")
def _flatten(b: Builder, input: Node, start_dim: int = 0, end_dim: int = -1) -> Node:
    start, end = (dimension(dim, input.meta.rank) for dim in (start_dim, end_dim))
    return _reshape(b, input, [*b.sizes(input, 0, start), -1, *b.sizes(input, end + 1)])


@rule("unflatten")
def _unflatten(b: Builder, input: Node, dim: int, sizes: Any) -> Node:
    dim = dimension(dim, input.meta.rank)
    return _reshape(b, input, [*b.sizes(input, 0, dim), *sizes, *b.sizes(input, dim + 1)])


@rule("permute")
def _permute(b: Builder, input: Node, *order: Any, dims: Any = None) -> Node:
    return b.add(
        "permute", input, *(dimension(d, input.meta.rank) for d in integers(order or (dims,)))
    )


@rule("transpose", "swapaxes", "swapdims", "mT")
def transpose(b: Builder, input: Node, dim0: int = -2, dim1: int = -1) -> Node:
    order = list(range(input.meta.rank))
    one, other = dimension(dim0, len(order)), dimension(dim1, len(order))
    order[one], order[other] = other, one
    return b.add("permute", input, *order)


@rule("t", "T")
def _reverse_dimensions(b: Builder, input: Node) -> Node:
    return b.add("permute", input, *reversed(range(input.meta.rank)))


@rule("movedim")
def _movedim(b: Builder, input: Node, source: int, destination: int) -> Node:
    order = list(range(input.meta.rank))
    source, destination = dimension(source, len(order)), dimension(destination, len(order))
    order.insert(destination, order.pop(source))
    return b.add("permute", input, *order)


@rule("unsqueeze")
def _unsqueeze(b: Builder, input: Node, dim: int) -> Node:
    return b.unsqueeze(input, dimension(dim, input.meta.rank + 1), input.meta.rank)


@rule("squeeze")
def _squeeze(b: Builder, input: Node, dim: Any = None) -> Node:
    rank = input.meta.rank
    dims = range(rank) if dim is None else [dimension(each, rank) for each in integers((dim,))]
    for each in dims:
        b.check("eq", b.size(input, each), 1, input.meta.shape[each] == 1)
    kept = [each for each in range(rank) if each not in dims or input.meta.shape[each] != 1]
    return b.add("permute", input, *kept)


@rule("expand", "broadcast_to")
def _expand(b: Builder, input: Node, *sizes: Any, size: Any = None) -> Node:
    return b.add("expand", input, *integers(sizes or (size,)))


@rule("expand_as")
def _expand_as(b: Builder, input: Node, other: Node) -> Node:
    return b.add("expand", input, *b.sizes(other))


@rule("repeat")
def _repeat(b: Builder, input: Node, *repeats: Any) -> Node:
    repeats = integers(repeats)
    sizes = [1] * (len(repeats) - input.meta.rank) + b.sizes(input)
    pairs = list(zip(repeats, sizes, strict=True))
    require(2 * len(pairs) <= MAX_RANK and 0 not in b.result.shape)
    for count in repeats:
        b.check("le", 0, count)
    spread = b.add("reshape", input, *(each for size in sizes for each in (1, size)))
    expanded = b.add("expand", spread, *(each for pair in pairs for each in pair))
    return b.add("reshape", expanded, *(b.number("mul", *pair) for pair in pairs))


@rule("repeat_interleave")
def _repeat_interleave(b: Builder, input: Node, repeats: Any, dim: int) -> Node:
    rank, sizes = input.meta.rank, b.sizes(input)
    require(is_integer(repeats) and rank < MAX_RANK and 0 not in b.result.shape)
    end = dimension(dim, rank) + 1
    b.check("le", 0, repeats)
    expanded = b.add("expand", b.unsqueeze(input, end, rank), *sizes[:end], repeats, *sizes[end:])
    return b.add("reshape", expanded, *sizes[: end - 1], -1, *sizes[end:])


@rule("tril", "triu")
def _triangle(b: Builder, input: Node, diagonal: Any = 0) -> Node:
    require(is_integer(diagonal))
    places = Meta(torch.int64, input.meta.shape[-2:], (0, 1))
    height, width = b.sizes(input, -2)
    rows = b.add("permute", b.add("arange", 0, height, 1), 0, -1, meta=places)
    offsets = b.add("sub", b.add("arange", 0, width, 1, meta=places), rows, meta=places)
    sides = (offsets, diagonal) if b.name == "tril" else (diagonal, offsets)
    is_kept = b.add("le", *sides, meta=places._replace(dtype=torch.bool))
    return b.elementwise("where", is_kept, input, 0)


@rule("select")
def _select(b: Builder, input: Node, dim: int, index: Any) -> Node:
    require(is_integer(index))
    return b.add("select", input, dimension(dim, input.meta.rank), index)


@rule("narrow")
def _narrow(b: Builder, input: Node, dim: int, start: Any, length: Any) -> Node:
    require(is_integer(start) and is_integer(length) and traced(start) >= 0)
    dim, stop = dimension(dim, input.meta.rank), b.number("add", start, length)
    for low, high in (0, start), (start, stop), (stop, b.size(input, dim)):
        b.check("le", low, high)
    return b.slice(input, dim, start, stop)


def _part(b: Builder, node: Node, index: int) -> Node:
    """One of several results, which is known by its own traced form."""
    node.meta = b.graph.current.meta[index]
    return node


@rule("split", "split_with_sizes")
def _split(
    b: Builder,
    input: Node,
    split_size_or_sections: Any = None,
    dim: int = 0,
    split_size: Any = None,
) -> list[Node]:
    sizes = split_size if split_size_or_sections is None else split_size_or_sections
    dim, count = dimension(dim, input.meta.rank), len(b.graph.current.meta)
    is_even = is_integer(sizes)
    sizes = integers(([sizes] * count if is_even else sizes,))
    edges = [0]
    for size in sizes:
        b.check("le", 0, size)
        edges.append(b.number("add", edges[-1], size))
    length = b.size(input, dim)
    b.check("le" if is_even else "eq", length, edges[-1])
    if is_even and count > 1:
        b.check("lt", edges[-2], length)
    return [_part(b, b.slice(input, dim, *edges[n : n + 2]), n) for n in range(count)]


@rule("chunk")
def _chunk(b: Builder, input: Node, chunks: Any, dim: int = 0) -> list[Node]:
    length, chunks = b.size(input, dimension(dim, input.meta.rank)), b.fixed(chunks)
    require(traced(length) > 0)
    b.check("lt", 0, length)
    return _split(b, input, b.number("floordiv", b.number("add", length, chunks - 1), chunks), dim)


@rule("unbind")
def _unbind(b: Builder, input: Node, dim: int = 0) -> list[Node]:
    count = b.fixed(b.size(input, dimension(dim, input.meta.rank)))
    return [_part(b, _select(b, input, dim, index), index) for index in range(count)]


@rule("__getitem__")
def _getitem(b: Builder, input: Node, index: Any) -> Node:
    items = list(index) if type(index) is tuple else [index]
    taking = sum(item is not None and item is not ... for item in items)
    require(sum(item is ... for item in items) <= 1)
    dim, rank, result, indices = 0, input.meta.rank, input, {}
    for item in items:
        if item is ...:
            dim += input.meta.rank - taking
        elif item is None:
            result, dim, rank = b.unsqueeze(result, dim, rank), dim + 1, rank + 1
        elif type(item) is slice:
            if item != slice(None):
                result = b.slice(
                    result, dim, item.start, item.stop, 1 if item.step is None else item.step
                )
            dim += 1
        elif is_integer(item):
            result, rank = b.add("select", result, dim, item), rank - 1
        else:
            require(
                is_tensor(item) and item.meta.dtype in (torch.int64, torch.int32) and item.meta.rank
            )
            indices[dim], dim = item, dim + 1
    if not indices:
        return result
    dims = list(indices)
    require(dims == list(range(dims[0], dims[-1] + 1)))
    return _index(b, result, rank, dims[0], list(indices.values()), wraps=True)


def _index(
    b: Builder, input: Node, rank: int, first: int, indices: list[Node], wraps: bool
) -> Node:
    """The indices are for consecutive dimensions from `first` on."""
    if first == 0:
        return b.add("index", input, wraps, *indices)
    end, new = first + len(indices), max(each.meta.rank for each in indices)
    moved = b.add("permute", input, *range(first, end), *range(first), *range(end, rank))
    picked = b.add("index", moved, wraps, *indices)
    order = *range(new, new + first), *range(new), *range(new + first, rank - len(indices) + new)
    return b.add("permute", picked, *order)


@rule("embedding")
def _embedding(b: Builder, weight: Node, indices: Node, *_: Any) -> Node:
    return b.add("index", weight, False, indices)


@rule("index_select")
def _index_select(b: Builder, input: Node, dim: int, index: Node) -> Node:
    require(index.meta.rank == 1)
    return _index(b, input, input.meta.rank, dimension(dim, input.meta.rank), [index], wraps=False)


@rule("gather")
def _gather(b: Builder, input: Node, dim: int, index: Node) -> Node:
    rank = input.meta.rank
    require(index.meta.rank == rank and 0 not in index.meta.shape)
    indices = [
        b.add("permute", b.add("arange", 0, size, 1), 0, *[-1] * (rank - 1 - each))
        for each, size in enumerate(b.sizes(index))
    ]
    indices[dimension(dim, rank)] = index
    return b.add("index", input, False, *indices)


@rule("cat", "concat", "concatenate")
def _cat(b: Builder, tensors: Any, dim: int = 0, *, axis: int | None = None) -> Node:
    require(len(tensors) + 2 <= MAX_OPERANDS and 0 not in b.result.shape)
    dim = dimension(dim if axis is None else axis, b.result.rank)
    return b.add("cat", stored(b.result.dtype), dim, *tensors)


@rule("stack")
def _stack(b: Builder, tensors: Any, dim: int = 0) -> Node:
    rank = b.result.rank
    return _cat(b, [b.unsqueeze(each, dimension(dim, rank), rank - 1) for each in tensors], dim)


@rule("roll")
def _roll(b: Builder, input: Node, shifts: Any, dims: Any) -> Node:
    require(integers((dims,)) and 0 not in input.meta.shape)
    result = input
    for shift, each in zip(integers((shifts,)), integers((dims,)), strict=True):
        dim = dimension(each, input.meta.rank)
        edge = b.number("mod", b.number("mul", shift, -1), b.size(input, dim))
        result = _cat(b, [b.slice(result, dim, edge), b.slice(result, dim, None, edge)], dim)
    return result


@rule("pad", "constant_pad_nd")
def _pad(b: Builder, input: Node, pad: Any, mode: Any = "constant", value: Any = None) -> Node:
    require(mode == "constant" and all(traced(each) >= 0 for each in integers((pad,))))
    result, sizes, dtype = input, b.sizes(input), stored(b.result.dtype)
    for place in range(0, len(pad), 2):
        dim, sides = input.meta.rank - 1 - place // 2, tuple(pad[place : place + 2])
        if sides != (0, 0):
            fill = functools.partial(b.add, "full", dtype, value or 0, *sizes[:dim])
            before, after = (fill(side, *sizes[dim + 1 :]) for side in sides)
            result = _cat(b, [before, result, after], dim)
            sizes[dim] = b.number("add", sizes[dim], b.number("add", *sides))
    return result


@rule("upsample_nearest2d")
def _upsample(b: Builder, input: Node, size: Any, scales: Any) -> Node:
    batch, channels, *sides = b.sizes(input)
    factors = [
        new // old for new, old in zip(b.result.shape[2:], input.meta.shape[2:], strict=True)
    ]
    wanted = [b.number("mul", side, factor) for side, factor in zip(sides, factors, strict=True)]
    require(
        list(scales) == factors if scales else list(map(traced, size)) == list(map(traced, wanted))
    )
    require(max(factors) < _FIRST_INEXACT_FACTOR)
    for given, each in zip(size or (), wanted, strict=False):
        b.check("eq", given, each)
    spread = b.add("permute", input, 0, 2, -1, 3, -1, 1)
    expanded = b.add("expand", spread, -1, -1, factors[0], -1, factors[1], -1)
    return b.add("permute", b.add("reshape", expanded, batch, *wanted, channels), 0, 3, 1, 2)


@rule("full")
def _full(b: Builder, size: Any, fill_value: Any, **_: Any) -> Node:
    require(is_number(fill_value))
    require(b.result.dtype not in NARROW_INTEGERS or fits(fill_value, b.result.dtype))
    return b.add("full", stored(b.result.dtype), fill_value, *integers((size,)))


@rule("zeros", "ones")
def _zeros(b: Builder, *sizes: Any, size: Any = None, **_: Any) -> Node:
    return _full(b, integers(sizes or (size,)), int("ones" in b.name))


@rule("new_zeros", "new_ones", "new_full")
def _new(b: Builder, _: Node, *args: Any, **kwargs: Any) -> Node:
    return _full(b, *args, **kwargs) if b.name == "new_full" else _zeros(b, *args, **kwargs)


@rule("zeros_like", "ones_like", "full_like")
def _like(b: Builder, input: Node, fill_value: Any = None, **_: Any) -> Node:
    return _full(b, b.sizes(input), int("ones" in b.name) if fill_value is None else fill_value)


@rule("tensor", "scalar_tensor")
def _tensor(b: Builder, data: Any, **_: Any) -> Node:
    return _full(b, (), data)


@rule("arange")
def _arange(b: Builder, *bounds: Any, dtype: Any = None, device: Any = None) -> Node:
    bounds = integers(bounds)
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    require(traced(step) > 0)
    counted = b.add("arange", start, end, step, meta=b.result._replace(dtype=torch.int64))
    return b.cast(counted, b.result.dtype)
