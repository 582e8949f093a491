"""A small extract of an output, by which a worker shows that it has the program's model."""

from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmedic.calls.trees import leaves

_MOST_LEAVES, _MOST_VALUES = 256, 4096
# The same kernels run on both sides, but memory that is aligned otherwise may change a sum's
# order. This share of the largest value allows for that, as do a few roundings of a narrow type.
_TOLERANCE, _ROUNDINGS = 1e-4, 4


class Extract(NamedTuple):
    shape: tuple[int, ...]
    values: Tensor


Digest = list[Extract | str | int]


def digest(output: Any) -> Digest:
    parts: Digest = []
    for _, leaf in islice(leaves(output), _MOST_LEAVES):
        if isinstance(leaf, np.ndarray | np.number | float):
            array = np.asarray(leaf)
            if array.dtype.kind in "fiub":
                values = array.flat[:: _step(array.size)].astype(array.dtype.newbyteorder("="))
                parts.append(Extract(array.shape, torch.from_numpy(values)))
        elif isinstance(leaf, Tensor) and not (leaf.is_nested or leaf.is_quantized):
            flat = leaf.detach().to_dense().reshape(-1)
            parts.append(Extract(tuple(leaf.shape), flat[:: _step(len(flat))].clone()))
        elif isinstance(leaf, str | int):
            parts.append(leaf)
    return parts


def _step(size: int) -> int:
    """Odd, so that it does not meet the same channel of every row."""
    return size // _MOST_VALUES | 1


def mismatch(got: Digest, recorded: Digest) -> str | None:
    """How they differ, in words that quote no value. None if they agree."""
    if len(got) != len(recorded):
        return "has another structure"
    for ours, theirs in zip(got, recorded, strict=True):
        if isinstance(ours, Extract) and isinstance(theirs, Extract):
            if ours.shape != theirs.shape or ours.values.dtype != theirs.values.dtype:
                return "has another shape or type"
            if not _close(ours.values, theirs.values):
                return "has other values"
        elif type(ours) is not type(theirs) or ours != theirs:
            return "has other values"
    return None


def _close(got: Tensor, recorded: Tensor) -> bool:
    if not (got.is_floating_point() or got.is_complex()) or not got.numel():
        return torch.equal(got, recorded)
    share = max(_TOLERANCE, _ROUNDINGS * torch.finfo(got.dtype).eps)
    scale = float(recorded.abs().nan_to_num(0, 0, 0).max())
    return torch.allclose(got, recorded, rtol=0, atol=share * scale, equal_nan=True)
