"""Scaled dot-product attention over whole sequences, as in an encoder or on a prompt."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmedic.kernels.native import library
from torchmedic.kernels.native.tensors import is_readable

# Keys and values are packed on each call, which fewer queries do not pay for.
_MIN_QUERIES = 4
# A head's packed keys and values stay in the cache up to this size. torch cuts up larger ones.
_MAX_HEAD_FLOATS = 128 * 1024
_NO_MASK = (0, 0, 0, 0)


def scaled_dot_product_attention(*args: Any, **kwargs: Any) -> Tensor:
    """As torch's function of this name, which gets the calls that the kernel does not take."""
    output = attend(*args, **kwargs) if len(args) in range(3, 7) else None
    return F.scaled_dot_product_attention(*args, **kwargs) if output is None else output


def attend(
    query: Any,
    key: Any,
    value: Any,
    /,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    *,
    scale: Any = None,
    enable_gqa: Any = False,
    **others: Any,
) -> Tensor | None:
    """The result, or None for a call that is left to torch."""
    if others or dropout_p != 0 or not isinstance(scale, float | None):
        return None
    if {type(is_causal), type(enable_gqa)} != {bool} or (is_causal and attn_mask is not None):
        return None
    if not all(is_readable(x) and x.dim() == 4 and x.stride(3) == 1 for x in (query, key, value)):
        return None
    batch, heads, queries, depth = query.shape
    _, key_heads, keys, _ = key.shape
    if not key.shape == value.shape == (batch, key_heads, keys, depth):
        return None
    if key_heads != heads and not (enable_gqa and key_heads and heads % key_heads == 0):
        return None
    if queries < _MIN_QUERIES or not 0 < keys * depth <= _MAX_HEAD_FLOATS or not (batch and heads):
        return None
    # A pickled model may have come to a machine that lacks the library.
    if not library.is_available():
        return None
    mask = None
    if attn_mask is not None:
        mask = _additive_mask(attn_mask, (batch, heads, queries, keys))
        if mask is None:
            return None
    # torch's result has the query's layout too, which the code after it may count on.
    output = torch.empty_like(query)
    if output.stride(3) != 1:
        return None

    request = library.pack_attention(
        *_heads(query),
        *_heads(key),
        *_heads(value),
        *(_NO_MASK if mask is None else _heads(mask)),
        *_heads(output),
        *(batch, heads, queries, keys, depth, heads // key_heads, is_causal),
        1 / math.sqrt(depth) if scale is None else scale,
    )
    if library.load().attend(request):
        raise MemoryError(library.OUT_OF_MEMORY)
    return output


def _heads(x: Tensor) -> tuple[int, ...]:
    return x.data_ptr(), *x.stride()[:3]


def _additive_mask(mask: Any, shape: tuple[int, ...]) -> Tensor | None:
    """A float view of `shape`, with consecutive columns."""
    if type(mask) is not Tensor or mask.is_nested or mask.dim() not in (2, 4):
        return None
    sizes = zip(reversed(mask.shape), reversed(shape), strict=False)
    if not all(size in (1, full) for size, full in sizes):
        return None
    if mask.dtype is torch.bool and mask.layout == torch.strided:
        mask = torch.where(mask, 0.0, -math.inf)
    if not is_readable(mask):
        return None
    expanded: Tensor = mask.expand(shape)
    return expanded if expanded.stride(3) == 1 else None
