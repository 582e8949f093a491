"""Rules for products, convs, pools, norms and attention."""

import math
import re
from functools import partial, reduce
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from torchmedic.graph.constants import derive, is_constant, transposed
from torchmedic.graph.decompose.builder import (
    Builder,
    integers,
    is_float,
    is_tensor,
    require,
    rule,
    traced,
)
from torchmedic.graph.decompose.views import transpose
from torchmedic.graph.ir import Node
from torchmedic.kernels.native.executor import FLOATS, MAX_RANK
from torchmedic.kernels.native.library import MAX_SETTING, attention_microkernel
from torchmedic.kernels.operation import Geometry


def _product(
    b: Builder,
    input: Node,
    weight: Node,
    bias: Node | None,
    geometry: Geometry | None,
    **flags: Any,
) -> Node:
    """It has an input, a weight, a scale and a bias for each output, and a residual."""
    require(is_constant(weight) and (bias is None or is_constant(bias)))
    require(b.result.dtype in FLOATS and 0 not in (*input.meta.shape, *weight.meta.shape))
    # The layouts are for a kernel that torch runs.
    kwargs = {"input": input.meta, **flags}
    return b.add("product", input, weight, None, bias, None, target=geometry, kwargs=kwargs)


@rule("linear")
def _linear(b: Builder, input: Node, weight: Node, bias: Node | None = None) -> Node:
    require(weight.meta.rank == 2 and (bias is None or bias.meta.shape == weight.meta.shape[:1]))
    if is_constant(weight) and (bias is None or is_constant(bias)):
        return _product(b, input, weight, bias, None)
    return _matmul(b, input, transpose(b, weight), bias)


def _matmul(b: Builder, left: Node, right: Node, bias: Node | None = None) -> Node:
    require(
        b.options.is_native
        and b.result.dtype in FLOATS
        and 0 not in (*left.meta.shape, *b.result.shape)
    )
    return b.add("matmul", left, right, bias, None)


@rule("matmul", "mm", "bmm")
def _any_matmul(b: Builder, input: Node, other: Node) -> Node:
    require(other.meta.rank == 2 or min(input.meta.rank, other.meta.rank) >= 2)
    if b.name != "matmul" and b.result.rank == 3:
        b.check("eq", b.size(input, 0), b.size(other, 0))
    if is_constant(other) and other.meta.rank == 2:
        return _product(b, input, transposed(b.graph, b.copies, other), None, None)
    return _matmul(b, input, other)


@rule("addmm")
def _addmm(b: Builder, input: Node, mat1: Node, mat2: Node) -> Node:
    require(is_constant(mat2))
    return _linear(b, mat1, transposed(b.graph, b.copies, mat2), input)


@rule("baddbmm")
def _baddbmm(
    b: Builder, input: Node, batch1: Node, batch2: Node, *, beta: Any = 1, alpha: Any = 1
) -> Node:
    require(not b.graph.current.writes and traced(alpha) != 0)
    b.check("eq", b.size(batch1, 0), b.size(batch2, 0))
    b.check("eq", alpha, 0, holds=False)
    # With a beta of 0, torch reads only the input's sizes.
    if b.fixed(beta) == 0:
        addend = b.add("full", torch.float32, 0, *b.sizes(input), meta=input.meta)
    else:
        addend = b.elementwise("mul", input, beta, meta=input.meta)
    product = _matmul(b, batch1, batch2)
    return b.elementwise("multiply_add", product, alpha, addend, sized_as=product)


@rule("einsum")
def _einsum(b: Builder, equation: str, left: Node, right: Node) -> Node:
    """Two operands and no ellipsis, where each letter stands once in two or three of the terms."""
    terms = re.split(",|->", equation.replace(" ", ""))
    require(len(terms) == 3 and "." not in equation and all(len(set(t)) == len(t) for t in terms))
    first, second, result = terms
    require(all("".join(terms).count(letter) > 1 for letter in first + second))
    sizes = dict(zip(first, b.sizes(left), strict=True))
    for letter, size in zip(second, b.sizes(right), strict=True):
        require(traced(sizes.setdefault(letter, size)) == traced(size))
        b.check("eq", sizes[letter], size)
    batch = [letter for letter in result if letter in first and letter in second]
    rows, columns = ([each for each in result if each not in term] for term in (second, first))
    summed = [letter for letter in first if letter not in result]
    require(len(batch) + 2 <= MAX_RANK)

    def as_matrices(tensor: Node, term: str, *groups: list[str]) -> Node:
        ordered = b.add("permute", tensor, *map(term.index, chain(batch, *groups)))
        lengths = [reduce(partial(b.number, "mul"), map(sizes.get, g), 1) for g in groups]
        return b.add("reshape", ordered, *map(sizes.get, batch), *lengths, meta=tensor.meta)

    matrices = as_matrices(left, first, rows, summed), as_matrices(right, second, summed, columns)
    letters = batch + rows + columns
    product = b.add("reshape", _matmul(b, *matrices), *map(sizes.get, letters))
    return b.add("permute", product, *map(letters.index, result))


def _per_axis(b: Builder, setting: Any, axes: int) -> tuple[int, ...]:
    values = tuple(map(b.fixed, integers((setting,))))
    require(len(values) in (1, axes) and max(values) <= MAX_SETTING)
    return values * (axes // len(values))


@rule("conv1d", "conv2d", "conv3d")
def _conv(
    b: Builder,
    input: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Node:
    require(input.meta.rank == weight.meta.rank)
    taps = weight.meta.shape[2:]
    stride, dilation = (_per_axis(b, setting, len(taps)) for setting in (stride, dilation))
    spans = [step * (size - 1) for step, size in zip(dilation, taps, strict=True)]
    if isinstance(padding, str):
        require(padding == "valid" or all(span % 2 == 0 for span in spans))
        padding = [span // 2 if padding == "same" else 0 for span in spans]
    geometry = Geometry(_per_axis(b, padding, len(taps)), stride, dilation, b.fixed(groups))
    return _product(b, input, weight, bias, geometry)


@rule("conv_transpose2d")
def _transposed_conv(
    b: Builder,
    input: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Node:
    settings = [_per_axis(b, each, 2) for each in (stride, padding, output_padding, dilation)]
    require(settings == [weight.meta.shape[2:], (0, 0), (0, 0), (1, 1)] and groups == 1)
    require(b.options.is_native and input.meta.rank == 4)
    geometry = Geometry((0, 0), settings[0], (1, 1), 1)
    return _product(b, input, weight, bias, geometry, transposed=True)


def _windows(b: Builder, input: Node, size: Any, stride: Any, padding: Any) -> list[Any]:
    require(b.options.is_native and is_float(input))
    require(input.meta.rank == 4 and 0 not in input.meta.shape)
    return [_per_axis(b, each, 2) for each in (size, stride or size, padding)]


@rule("max_pool2d")
def _max_pool(
    b: Builder,
    input: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Node:
    require(not return_indices and _per_axis(b, dilation, 2) == (1, 1))
    windows = _windows(b, input, kernel_size, stride, padding)
    if ceil_mode:
        return b.add("pool", input, False, False, True, *chain(*zip(*windows, strict=True)))
    return b.add("max_pool", input, target=(input.meta.shape[1], *windows))


@rule("avg_pool2d")
def _average_pool(
    b: Builder,
    input: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Node:
    require(divisor_override is None)
    axes = zip(*_windows(b, input, kernel_size, stride, padding), strict=True)
    return b.add("pool", input, True, count_include_pad, ceil_mode, *chain(*axes))


def _scale_and_shift(
    mean: Tensor, variance: Tensor, gain: Tensor | None, bias: Tensor | None, eps: float, rank: int
) -> list[Tensor]:
    scale = (variance.double() + eps).rsqrt() * (1 if gain is None else gain)
    shift = (0 if bias is None else bias) - mean * scale
    return [each.float().view(-1, *[1] * (rank - 2)) for each in (scale, shift)]


@rule("batch_norm")
def _batch_norm(
    b: Builder,
    input: Node,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: Any,
    eps: Any,
    cudnn_enabled: bool = False,
) -> Node:
    require(not training and b.result.dtype in FLOATS and is_constant(running_mean))
    terms = running_mean, running_var, weight, bias
    require(all(each is None or is_constant(each) for each in terms))
    scale, shift = derive(
        b.graph, b.copies, _scale_and_shift, *terms, b.fixed(eps), input.meta.rank
    )
    return b.elementwise("multiply_add", input, scale, shift, sized_as=input)


@rule("group_norm")
def _group_norm(
    b: Builder,
    input: Node,
    num_groups: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
    cudnn_enabled: bool = False,
) -> Node:
    """No step moves the image into another layout."""
    require(b.result.dtype in FLOATS)
    sizes, groups = b.sizes(input), b.fixed(num_groups)
    channels = b.fixed(sizes[1])
    grouped = sizes[0], groups, channels // groups, -1
    per_channel = channels, *[1] * (input.meta.rank - 2)

    def group_means(x: Node) -> Node:
        means = b.reduce("mean", b.add("reshape", x, *grouped), [3], keepdim=True)
        spread = b.add("expand", b.reduce("mean", means, [2], keepdim=True), *grouped)
        return b.add("reshape", spread, sizes[0], *per_channel)

    centred = b.elementwise("sub", input, group_means(input))
    variance = group_means(b.elementwise("mul", centred, centred))
    gain = b.add("reshape", weight, *per_channel) if weight else 1.0
    shift = b.add("reshape", bias, *per_channel) if bias else 0.0
    scale = b.elementwise("div", gain, b.elementwise("sqrt", b.elementwise("add", variance, eps)))
    return b.elementwise("multiply_add", centred, scale, shift)


def _normalise(
    b: Builder, input: Node, shape: Any, weight: Any, bias: Any, eps: Any, is_centred: bool
) -> Node:
    (length,) = integers((shape,)) if len(integers((shape,))) == 1 else (None,)
    require(length is not None and b.result.dtype in FLOATS and 0 not in input.meta.shape)
    if weight is None or type(length) is Node:
        b.check("eq", b.size(input, input.meta.rank - 1), length)
    return b.add("norm", input, weight, bias, eps, is_centred)


@rule("layer_norm")
def _layer_norm(
    b: Builder,
    input: Node,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
    cudnn_enable: bool = False,
) -> Node:
    return _normalise(b, input, normalized_shape, weight, bias, eps, is_centred=True)


@rule("rms_norm")
def _rms_norm(
    b: Builder, input: Node, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> Node:
    require(eps is not None or b.result.dtype is torch.float32)
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _normalise(b, input, normalized_shape, weight, None, eps, is_centred=False)


@rule("scaled_dot_product_attention")
def _attention(
    b: Builder,
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Node:
    shape = query.meta.shape
    require(b.options.is_native and b.result.dtype in FLOATS and len(shape) == key.meta.rank == 4)
    require(key.meta.shape == value.meta.shape and key.meta.shape[0] == shape[0])
    require(0 not in (*shape, *key.meta.shape) and shape[1] % key.meta.shape[1] == 0)
    if is_tensor(attn_mask):
        require(not is_causal and attn_mask.meta.shape[-1:] == key.meta.shape[2:3])
        if attn_mask.meta.dtype is torch.bool:
            meta = attn_mask.meta._replace(dtype=torch.float32)
            attn_mask = b.add("where", attn_mask, 0.0, -math.inf, meta=meta)
    if scale is None:
        scale = 1 / math.sqrt(b.fixed(b.size(query, 3)))
    usual = b.options.precision if b.options.narrows_attention else None
    is_narrow = usual and b.options.hint(b.graph.current.place.module, "precision") != "float32"
    settings = scale, is_causal, enable_gqa, attention_microkernel() if is_narrow else None
    return b.add("attention", query, key, value, attn_mask, *settings)
