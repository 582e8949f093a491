"""torch's private oneDNN operators. No other module names them."""

import ctypes
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from torchmedic.kernels.operation import Activation, Geometry, Operation

_ops = torch.ops.mkldnn
_NEEDED = (
    "_reorder_convolution_weight",
    "_convolution_pointwise",
    "_convolution_pointwise_",
    "_reorder_linear_weight",
    "_linear_pointwise",
    "data_ptr",
    "_nbytes",
)
# Two packings of one weight that differ at all already differ in their first blocks.
_COMPARED_BYTES = 1 << 18


@functools.cache
def supports(dtype: torch.dtype) -> bool:
    """Whether this torch has the operators, and this CPU runs them in `dtype`."""
    if not torch.backends.mkldnn.is_available() or not all(hasattr(_ops, n) for n in _NEEDED):
        return False
    short = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    probe = getattr(_ops, f"_is_mkldnn_{short}_supported", None)
    return dtype == torch.float32 or bool(probe and probe())


def keeps_nan(activation: Activation) -> bool:
    """oneDNN's activations that clamp turn a NaN into one of their limits."""
    return activation.name not in ("relu", "hardtanh", "hardsigmoid")


def can_pack(operation: Operation) -> bool:
    weight = operation.weight
    return is_dense(weight, weight.dtype) and supports(weight.dtype)


def is_dense(x: Tensor, dtype: torch.dtype) -> bool:
    """Whether `x` is an ordinary CPU tensor of `dtype` that is not empty."""
    ordinary = x.is_cpu and x.layout == torch.strided and not x.is_nested
    return ordinary and x.dtype == dtype and x.numel() > 0


def pack_conv(weight: Tensor, geometry: Geometry, shape: Sequence[int]) -> Tensor:
    packed: Tensor = _ops._reorder_convolution_weight(weight, *geometry, shape)
    return packed


def packed_alike(one: Tensor, other: Tensor) -> bool:
    """Whether two packings of one weight agree."""
    size = _ops._nbytes(one)
    if size != _ops._nbytes(other):
        return False
    heads = {ctypes.string_at(_ops.data_ptr(t), min(size, _COMPARED_BYTES)) for t in (one, other)}
    return len(heads) == 1


def conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, activation: Activation
) -> Tensor:
    output: Tensor = _ops._convolution_pointwise.default(
        x, weight, bias, *geometry, *activation.post_op
    )
    return output


def conv_add_(
    total: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, relu: bool
) -> Tensor:
    """Add the conv of `x` to `total` in place."""
    output: Tensor = _ops._convolution_pointwise_.binary(
        total, x, weight, bias, *geometry, "add", None, "relu" if relu else None, [], None
    )
    return output


def pack_linear(weight: Tensor, rows: int) -> Tensor:
    packed: Tensor = _ops._reorder_linear_weight(weight, rows)
    return packed


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    output: Tensor = _ops._linear_pointwise.default(x, weight, bias, *activation.post_op)
    return output
