"""How far an output is from its reference, and how far it may be."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmedic.calls.trees import leaves
from torchmedic.core.faults import Difference

# An honest kernel sums in another order than the plain path, which costs a small multiple of
# the plain path's own error.
PLAIN_MULTIPLE = 16
_SENSITIVE = 10
_SMALLEST_NORMAL = torch.finfo(torch.float32).tiny

Flat = list[tuple[str, Any]]


def floor(dtype: torch.dtype | None) -> float:
    """The error that is always allowed: 1e-4, or four roundings of a narrower type."""
    return max(1e-4, 4 * torch.finfo(dtype or torch.float32).eps)


def allowed_error(dtype: torch.dtype | None, plain_error: float) -> float:
    return max(floor(dtype), PLAIN_MULTIPLE * plain_error)


def sensitivity_limit(dtype: torch.dtype | None) -> float:
    """Where rounding alone does more than this, a comparison with float64 tells nothing."""
    return _SENSITIVE * floor(dtype)


def is_discrete(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def dense(tensor: Tensor) -> Tensor:
    if tensor.is_nested:
        return tensor.to_padded_tensor(0.0)
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()


def flatten(output: Any) -> Flat:
    """Dense tensors and plain values by their paths; any other object by its type's name."""
    plain = (bool, int, float, str, type(None))

    def simple(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray | np.number) and leaf.dtype.kind in "fiub":
            return torch.tensor(leaf)
        if isinstance(leaf, float):
            return torch.tensor(leaf, dtype=torch.float64)
        if isinstance(leaf, Tensor):
            return dense(leaf)
        return leaf if type(leaf) in plain else type(leaf).__name__

    return [(path, simple(leaf)) for path, leaf in leaves(output)]


def snapshot(output: Flat) -> Flat:
    """A copy that a later call cannot write to."""
    return [(path, v.clone() if isinstance(v, Tensor) else v) for path, v in output]


def agrees(got: Flat, plain: Flat, dtype: torch.dtype) -> bool:
    """Whether `got` is so near the plain path that it would pass whatever float64 says.

    With a gap of at most 15/16 of the floor, the gap plus the plain path's error is within the
    floor or within 16 times that error. This spares nearly every layer its float64 run.
    """
    limit = floor(dtype) * (PLAIN_MULTIPLE - 1) / PLAIN_MULTIPLE
    if len(got) == len(plain) == 1 and got[0][0] == plain[0][0]:
        ours, theirs = got[0][1], plain[0][1]
        floats = all(isinstance(t, Tensor) and t.is_floating_point() for t in (ours, theirs))
        alike = floats and ours.shape == theirs.shape
        if alike and largest(theirs - ours) <= limit * largest(theirs) < math.inf:
            return True
    return not difference(got, plain).exceeds(limit)


def largest(tensor: Tensor) -> float:
    """The largest magnitude, or NaN, without a copy of the tensor."""
    tensor = _real(tensor)
    return float(torch.stack(tensor.aminmax()).abs().max()) if tensor.numel() else 0.0


def _real(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor if tensor.dtype == torch.float32 else tensor.double()


def _position(flat_index: Tensor, shape: torch.Size) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(int(flat_index), shape))


def _compare_integers(path: str, got: Tensor, expected: Tensor) -> Difference:
    unequal = got != expected
    count, total = int(unequal.count_nonzero()), unequal.numel()
    found = Difference(integers=total, mismatched=count, output=path, count=count, total=total)
    if not count:
        return found
    index = _position(unequal.byte().argmax(), unequal.shape)
    return replace(found, index=list(index), got=got[index].item(), expected=expected[index].item())


def _compare_floats(path: str, got: Tensor, expected: Tensor, allowed: float) -> Difference:
    """Outputs can be large, so all is done within one temporary tensor."""
    got, expected = _real(got), _real(expected)
    if got.dtype == expected.dtype and torch.equal(got, expected):
        return Difference(total=got.numel(), output=path)
    gap = torch.empty_like(expected, dtype=torch.float64).copy_(got).sub_(expected).abs_()
    scale = largest(expected)
    if not math.isfinite(float(gap.sum())):
        same = (got == expected) | (got.isnan() & expected.isnan())
        gap = gap.nan_to_num_(math.inf, math.inf).masked_fill_(same, 0)
        scale = largest(expected.nan_to_num(0, 0, 0))
    flushed = 0
    if scale * allowed < 2**24 * _SMALLEST_NORMAL:
        tiny = (gap > 0) & (gap < _SMALLEST_NORMAL)
        flushed = int((tiny & (gap > allowed * scale)).sum())
        gap.masked_fill_(tiny, 0)
    gap.div_(max(scale, _SMALLEST_NORMAL))
    rms = float(torch.linalg.vector_norm(gap)) / math.sqrt(gap.numel())
    found = Difference(float(gap.max()), rms, flushed=flushed, total=gap.numel(), output=path)
    if found.error <= allowed:
        return found
    index = _position(gap.argmax(), gap.shape)
    return replace(
        found,
        count=int((gap > allowed).sum()),
        index=list(index),
        got=float(got[index]),
        expected=float(expected[index]),
    )


def _unlike(path: str, got: Any, expected: Any) -> str | None:
    """How two parts of an output differ, other than in the elements of a tensor."""
    if not (isinstance(got, Tensor) and isinstance(expected, Tensor)):
        if isinstance(got, str) and isinstance(expected, str) and got != expected:
            return f"output{path} is another text"  # It may be the user's data.
        if type(got) is not type(expected) or got != expected:
            return f"output{path} is {got!r:.40}, not {expected!r:.40}"
    elif got.shape != expected.shape:
        return f"output{path} has the shape {list(got.shape)}, not {list(expected.shape)}"
    return None


def difference(got: Flat, expected: Flat, allowed: float = 1e-4) -> Difference:
    """The worst of the differences between two flattened outputs, element by element."""
    if [path for path, _ in got] != [path for path, _ in expected]:
        return Difference(math.inf, problem="the output has another structure")
    parts = []
    for (path, ours), (_, theirs) in zip(got, expected, strict=True):
        if problem := _unlike(path, ours, theirs):
            return Difference(math.inf, output=path, problem=problem)
        if not isinstance(ours, Tensor) or not ours.numel():
            continue
        if is_discrete(theirs):
            parts.append(_compare_integers(path, ours, theirs))
        else:
            parts.append(_compare_floats(path, ours, theirs, allowed))
    worst_float = max(parts, key=lambda part: part.error, default=Difference())
    shown = worst_float
    if worst_float.error <= allowed:
        shown = next((part for part in parts if part.mismatched), worst_float)
    return replace(
        shown,
        error=worst_float.error,
        rms=worst_float.rms,
        integers=sum(part.integers for part in parts),
        mismatched=sum(part.mismatched for part in parts),
        flushed=sum(part.flushed for part in parts),
    )
