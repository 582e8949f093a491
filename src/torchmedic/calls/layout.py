"""Memory layouts, and giving a tuned model's outputs the layout that the original's had."""

import functools
from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from torchmedic.calls.trees import map_tensors, tensors

FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


@functools.cache
def _ordinary_dispatch_keys() -> set[int]:
    keys = set()
    for is_inference in True, False:
        with torch.inference_mode(is_inference):
            keys.add(torch._C._dispatch_keys(torch.empty(0, device="cpu")).raw_repr())
    return keys


def is_ordinary(tensor: Tensor) -> bool:
    """Whether its values simply lie in this process's memory.

    The dispatch keys rule out other devices, sparse and nested tensors, lazily negated views and
    the wrappers of vmap, all at once.
    """
    return torch._C._dispatch_keys(tensor).raw_repr() in _ordinary_dispatch_keys()


def is_dense(value: object) -> TypeGuard[Tensor]:
    """Whether it is a tensor with a shape and strides."""
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def shares_memory(one: Tensor, other: Tensor) -> bool:
    strided = one.layout is other.layout is torch.strided
    return one is other or (strided and torch._C._is_alias_of(one, other))  # type: ignore[attr-defined]


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """The dimensions from the outermost. Where sizes of 1 leave that open, the strides decide."""
    strides = list(tensor.stride())
    for dim in reversed(range(len(strides) - 1)):
        strides[dim] = strides[dim] or strides[dim + 1]
    sizes = tensor.shape
    return tuple(sorted(range(len(strides)), key=lambda dim: (-strides[dim], sizes[dim] == 1)))


def is_channels_last(tensor: Tensor) -> bool:
    """True only where it makes a difference: with one channel, the two layouts are the same."""
    dense = is_dense(tensor) and tensor.dim() in FORMATS
    return dense and not tensor.is_contiguous() and tensor.movedim(1, -1).is_contiguous()


def has_channels_innermost(tensor: Tensor) -> bool:
    """As a channels-last conv of any rank leaves its output, or a slice of that."""
    if tensor.dim() < 3 or not is_dense(tensor):
        return False
    return tensor.stride(1) == 1 and tensor.shape[1] > 1 and not tensor.is_contiguous()


def with_plain_strides(tensor: Tensor) -> Tensor:
    """Contiguous, also in the strides of size-1 dimensions, from which torch guesses the layout."""
    return tensor.contiguous().view(-1).view(tensor.shape)


def dimension_order(tensor: Tensor) -> list[int]:
    """The dimensions from the outermost in memory to the innermost."""
    dims = list(range(tensor.dim()))
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return dims
    return sorted(dims, key=lambda dim: -tensor.stride()[dim])


def in_order(tensor: Tensor, order: list[int]) -> Tensor:
    if tensor.layout != torch.strided or dimension_order(tensor) == order:
        return tensor
    return tensor.permute(order).contiguous().permute([order.index(d) for d in range(len(order))])


def usual_order(output: Tensor, channels_last: bool) -> list[int]:
    """The layout of an output of which the recipe says nothing."""
    dims = list(range(output.dim()))
    return [0, *dims[2:], 1] if channels_last and output.dim() in FORMATS else dims


class OutputLayout:
    """`orders` are the recipe's for the root's outputs. `channels_last` is the original's."""

    def __init__(self, orders: Sequence[list[int]], channels_last: bool) -> None:
        self.orders, self.channels_last = orders, channels_last

    def is_usual(self, output: Any, is_root: bool) -> bool:
        """A quick test. Below four dimensions, the usual order is the contiguous one."""
        small = type(output) is Tensor and output.dim() < 4 and output.layout == torch.strided
        return small and output.is_contiguous() and not (is_root and self.orders)

    def restore(self, output: Any, given: Any, skipped: tuple[int, ...], is_root: bool) -> Any:
        channels_last = self.channels_last or any(map(is_channels_last, tensors(given)))
        orders = iter(self.orders if is_root else ())

        def restore(tensor: Tensor) -> Tensor:
            order: list[int] = next(orders, [])
            if tensor.is_nested:
                return tensor
            if len(order) == tensor.dim():
                return in_order(tensor, order)
            # Within the model, an output in any other order is likely to be meant so.
            if is_root or has_channels_innermost(tensor):
                return in_order(tensor, usual_order(tensor, channels_last))
            return tensor

        return map_tensors(restore, output, skipped)
