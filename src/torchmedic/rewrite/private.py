"""torch's private oneDNN operators. No other module names them."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from torchmedic.core.errors import Unavailable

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

# Padding, stride, dilation and groups.
Geometry = tuple[Sequence[int], Sequence[int], Sequence[int], int]
# The name, scalars and algorithm of an activation that runs inside the kernel.
PostOp = tuple[str, Sequence[float], str]


@functools.cache
def supports(dtype: torch.dtype) -> bool:
    """Whether this torch has the operators, and this CPU runs them in `dtype`."""
    if not torch.backends.mkldnn.is_available() or not all(hasattr(_ops, n) for n in _NEEDED):
        return False
    short = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    probe = getattr(_ops, f"_is_mkldnn_{short}_supported", None)
    return dtype == torch.float32 or bool(probe and probe())


def require_onednn(onednn_knob: object) -> None:
    if onednn_knob == "off":
        raise Unavailable("it needs oneDNN, and onednn=off")
    if not supports(torch.float32):
        raise Unavailable(f"torch {torch.__version__} lacks the oneDNN operators here")


def pack_conv(weight: Tensor, geometry: Geometry, shape: Sequence[int]) -> Any:
    return _ops._reorder_convolution_weight(weight, *geometry, shape)


def packed_alike(one: Tensor, other: Tensor) -> bool:
    """Whether two packings of one weight agree. Where they do not, their first blocks differ."""
    size = _ops._nbytes(one)
    if size != _ops._nbytes(other):
        return False
    heads = {ctypes.string_at(_ops.data_ptr(t), min(size, 1 << 18)) for t in (one, other)}
    return len(heads) == 1


def conv(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, post: PostOp) -> Any:
    return _ops._convolution_pointwise.default(x, weight, bias, *geometry, *post)


def conv_add_(
    total: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, relu: bool
) -> Any:
    """Add the conv of `x` to `total` in place."""
    return _ops._convolution_pointwise_.binary(
        total, x, weight, bias, *geometry, "add", None, "relu" if relu else None, [], None
    )


def pack_linear(weight: Tensor, rows: int) -> Any:
    return _ops._reorder_linear_weight(weight, rows)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, post: PostOp) -> Any:
    return _ops._linear_pointwise.default(x, weight, bias, *post)


def pack_blocked_conv(weight: Tensor, geometry: Geometry, shape: Sequence[int]) -> Any:
    reorder: Any = torch._C._nn.mkldnn_reorder_conv2d_weight
    return reorder(weight.contiguous().to_mkldnn(), *geometry, shape)


class OperatorWatch(TorchDispatchMode):
    """A subclass sees each operator in `__torch_dispatch__`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operator imports torch._dynamo, which takes seconds.


def conv_backend(name: str, args: Sequence[Any]) -> str:
    """torch's own name, such as `slow2d`, for the kernel that the operator `name` takes."""
    select: Any = getattr(torch._C, "_select_conv_backend", None)
    given = list(args[2:])
    if name.startswith("conv_transpose"):
        given += [None, [1], [0], [0], 1, [1]][len(given) :]
        bias, stride, padding, extra, groups, dilation = given
        args = [*args[:2], bias, stride, padding, dilation, True, extra, groups]
    elif name in ("conv1d", "conv2d", "conv3d"):
        given += [None, [1], [0], [1], 1][len(given) :]
        bias, stride, padding, dilation, groups = given
        padding = [0] if isinstance(padding, str) else padding
        args = [*args[:2], bias, stride, padding, dilation, False, [0], groups]
    try:
        return str(select(*args[:9]).name).lower()
    except (TypeError, RuntimeError):
        return name
