"""torch's private oneDNN operators. No other module names them."""

import ctypes
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from torchmedic.kernels.operation import Geometry

_ops = torch.ops.mkldnn
_NEEDED = (
    "_reorder_convolution_weight",
    "_convolution_pointwise",
    "_reorder_linear_weight",
    "_linear_pointwise",
    "data_ptr",
    "_nbytes",
)
# The executor applies activations, since some of oneDNN's turn a NaN into a number.
_NO_POST_OP = ("none", (), "")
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


def conv(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    output: Tensor = _ops._convolution_pointwise.default(x, weight, bias, *geometry, *_NO_POST_OP)
    return output


def pack_linear(weight: Tensor, rows: int) -> Tensor:
    packed: Tensor = _ops._reorder_linear_weight(weight, rows)
    return packed


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output: Tensor = _ops._linear_pointwise.default(x, weight, bias, *_NO_POST_OP)
    return output
