"""The arithmetic in the operators that do most of it. A multiply-add counts as two.

torch's own counter lacks oneDNN's operators, sparse products and the fused transformer layers.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchmedic.calls.trees import tensors

_PRODUCTS = {"mm", "bmm", "matmul", "mv", "_sparse_mm"}
_PRODUCTS_WITH_SUM = {"addmm", "baddbmm", "addmv", "_sparse_addmm"}
# The arguments that hold the weights. A state or a mask, which lie outside them, is a matrix too.
_WEIGHTS = {
    "_native_multi_head_attention": slice(5, 9),
    "_transformer_encoder_layer_fwd": slice(3, 18),
}
_RECURRENT_WEIGHTS = slice(2, None)
_ATTENTION_LAYERS = set(_WEIGHTS)
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_RECURRENT |= {f"{name}_cell" for name in _RECURRENT}


def is_conv(name: str) -> bool:
    return name.startswith(("conv1d", "conv2d", "conv3d", "conv_transpose")) or (
        "convolution" in name and "weight" not in name
    )


def takes_weights(name: str) -> bool:
    others = {"linear", "einsum", "embedding", "embedding_bag"} | _ATTENTION_LAYERS | _RECURRENT
    return is_conv(name) or name in _PRODUCTS | _PRODUCTS_WITH_SUM | others


def is_packed_sequence(name: str, args: Sequence[Any]) -> bool:
    """A recurrent layer gets a PackedSequence as its data, and then its batch sizes."""
    return name in _RECURRENT and isinstance(args[1], Tensor) and args[1].dtype == torch.int64


def operands(name: str, args: Sequence[Any]) -> tuple[Tensor, Tensor] | None:
    """The two factors of a conv, a linear layer or a matrix product."""
    if is_conv(name) or name in _PRODUCTS | _PRODUCTS_WITH_SUM | {"linear", "_linear_pointwise"}:
        # The first argument of these is what the product is added to.
        first = name in _PRODUCTS_WITH_SUM or name == "_convolution_pointwise_"
        return args[first], args[first + 1]
    return None


def stored_values(tensor: Tensor) -> Tensor:
    """A sparse tensor's entries, or a dense tensor itself."""
    if tensor.is_sparse:
        return tensor._values()
    return tensor if tensor.layout == torch.strided or tensor.is_mkldnn else tensor.values()


def count(name: str, args: Sequence[Any], output: Tensor) -> float:
    if output.is_nested and name in _ATTENTION_LAYERS:
        # With a padding mask, torch's encoder runs each sequence at its own length.
        return sum(count(name, [x, *args[1:]], x) for x in args[0].unbind())
    if output.is_nested or not output.numel():
        return 0
    if pair := operands(name, args):
        left, right = pair
        if is_conv(name):
            transposed = "transpose" in name or (name.endswith("convolution") and args[6] is True)
            # Each position of the smaller side meets every weight once.
            side = left if transposed else output
            channels = side.shape[1] if side.dim() >= right.dim() - right.is_mkldnn else len(side)
            return 2 * side.numel() / channels * right.numel()
        density = min(stored_values(t).numel() / max(1, t.numel()) for t in pair)
        return 2 * output.numel() * left.shape[-1] * density
    if "scaled_dot_product" in name:
        query, key = args[:2]
        return float(2 * key.shape[-2] * (query.numel() + output.numel()))
    if name == "einsum" and len(args[1]) == 2:
        return _einsum(args[0], args[1], output)
    if name in _ATTENTION_LAYERS | _RECURRENT:
        x: Tensor = args[0]
        matrices = tensors(args[_WEIGHTS.get(name, _RECURRENT_WEIGHTS)])
        weights = sum(t.numel() for t in matrices if t.dim() == 2 and t.is_floating_point())
        attention = 4 * x.shape[-2] * x.numel() if name in _ATTENTION_LAYERS else 0
        return 2 * x.numel() / x.shape[-1] * weights + attention
    return 0


def _einsum(equation: str, factors: Sequence[Tensor], output: Tensor) -> float:
    """Each output sums over the letters that both factors have and the output lacks."""
    terms, _, result = equation.replace(" ", "").partition("->")
    left, right = terms.split(",")
    head, _, tail = left.partition("...")
    shape = factors[0].shape
    sizes = dict(zip(head, shape, strict=False)) | dict(zip(tail[::-1], shape[::-1], strict=False))
    summed = [size for letter, size in sizes.items() if letter in right and letter not in result]
    return 2 * output.numel() * math.prod(summed)
