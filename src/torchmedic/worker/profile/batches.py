"""Joins calls into a batch, and takes samples out of one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmedic.calls.trees import leaves
from torchmedic.worker.call import Call


def numbers(output: Any) -> list[Tensor]:
    """The tensors and the arrays of an output, as tensors."""
    found = [leaf for _, leaf in leaves(output) if isinstance(leaf, Tensor | np.ndarray)]
    return [torch.as_tensor(each) for each in found]


def is_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, str) for v in value)


def across(change: Callable[[Sequence[Any]], Any], calls: Sequence[Call]) -> Call:
    """One call, each of whose values is `change` of that value in all of `calls`."""

    def merged(values: Sequence[Any]) -> Any:
        first = values[0]
        if hasattr(first, "keys"):
            return {key: merged([value[key] for value in values]) for key in first}
        if isinstance(first, tuple | list) and not is_texts(first):
            parts = [merged(column) for column in zip(*values, strict=True)]
            return getattr(first, "_make", type(first))(parts)
        return change(values)

    args, kwargs = merged([(call.args, call.kwargs) for call in calls])
    return Call(args, kwargs, calls[0].method)


def cropped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """The start of `tensor`, which is all that is left of it without its padding."""
    return tensor[tuple(map(slice, shape))]
