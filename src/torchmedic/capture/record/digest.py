"""A small extract of an output, by which a worker shows that it has the program's model."""

from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmedic.calls.difference import Flat, difference, floor, is_discrete
from torchmedic.calls.trees import leaves

_MOST_LEAVES, _MOST_VALUES = 256, 4096


def digest(output: Any) -> Flat:
    """Some values of each part, under the part's shape and type."""
    parts: Flat = []
    for _, leaf in islice(leaves(output), _MOST_LEAVES):
        if isinstance(leaf, np.ndarray | np.number | float):
            array = np.asarray(leaf)
            if array.dtype.kind in "fiub":
                values = array.flat[:: _step(array.size)].astype(array.dtype.newbyteorder("="))
                parts.append((f"{array.shape} {values.dtype}", torch.from_numpy(values)))
        elif isinstance(leaf, Tensor) and not (leaf.is_nested or leaf.is_quantized):
            flat = leaf.detach().to_dense().reshape(-1)
            parts.append((f"{leaf.shape} {leaf.dtype}", flat[:: _step(len(flat))].clone()))
        elif isinstance(leaf, str | int):
            parts.append((type(leaf).__name__, leaf))
    return parts


def _step(size: int) -> int:
    """Odd, so that it does not meet the same channel of every row."""
    return size // _MOST_VALUES | 1


def mismatch(got: Flat, recorded: Flat) -> str | None:
    """How they differ, in words that quote no value. None if they agree."""
    if [form for form, _ in got] != [form for form, _ in recorded]:
        return "has another structure, shape or type"
    for ours, (form, theirs) in zip(got, recorded, strict=True):
        # The kernels are the same, but memory that is aligned otherwise may change a sum's order.
        rounds = isinstance(theirs, Tensor) and not is_discrete(theirs)
        allowed = floor(theirs.dtype) if rounds else 0
        if difference([ours], [(form, theirs)], allowed).exceeds(allowed):
            return "has other values"
    return None
