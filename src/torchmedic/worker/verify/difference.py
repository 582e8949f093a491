"""How far an output is from its reference, and how far it may be."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmedic.rewrite.nested import leaves

# An honest kernel sums in another order than the plain path, which costs a small multiple of
# the plain path's own error.
PLAIN_MULTIPLE = 16
_SMALLEST_NORMAL = torch.finfo(torch.float32).tiny

Flat = list[tuple[str, Any]]


def floor(dtype: torch.dtype | None) -> float:
    """The error that is always allowed: 1e-4, or four roundings of a narrower type."""
    return max(1e-4, 4 * torch.finfo(dtype or torch.float32).eps)


def allowed_error(dtype: torch.dtype | None, plain_error: float) -> float:
    return max(floor(dtype), PLAIN_MULTIPLE * plain_error)


@dataclass
class Difference:
    """`error` is the worst element relative to its tensor's largest; the rest describe it."""

    error: float = 0.0
    rms: float = 0.0
    # Elements beyond the allowed error, elements that differ by a subnormal amount, and all.
    count: int = 0
    flushed: int = 0
    total: int = 0
    output: str = ""
    index: list[int] = field(default_factory=list)
    got: float | None = None
    expected: float | None = None
    # Set where the outputs differ in more than their values.
    problem: str | None = None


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
    return difference(got, plain).error <= limit


def largest(tensor: Tensor) -> float:
    """The largest magnitude, or NaN, without a copy of the tensor."""
    tensor = _real(tensor)
    return float(torch.stack(tensor.aminmax()).abs().max()) if tensor.numel() else 0.0


def _real(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor if tensor.dtype == torch.float32 else tensor.double()


def _compare(path: str, got: Tensor, expected: Tensor, allowed: float) -> Difference:
    """Outputs can be large, so all is done within one temporary tensor."""
    exact = not (expected.is_floating_point() or expected.is_complex())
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
    # One wrong index is a wrong answer, however large the other indices are.
    gap = gap.ne_(0) if exact else gap.div_(max(scale, _SMALLEST_NORMAL))
    result = Difference(float(gap.max()), flushed=flushed, total=gap.numel(), output=path)
    result.rms = float(torch.linalg.vector_norm(gap)) / math.sqrt(gap.numel())
    if result.error > allowed:
        index = tuple(int(i) for i in np.unravel_index(int(gap.argmax()), gap.shape))
        result.count, result.index = int((gap > allowed).sum()), list(index)
        result.got, result.expected = float(got[index]), float(expected[index])
    return result


def difference(got: Flat, expected: Flat, allowed: float = 1e-4) -> Difference:
    """The worst of the differences between two flattened outputs."""
    if [path for path, _ in got] != [path for path, _ in expected]:
        return Difference(math.inf, problem="the output has another structure")
    worst, flushed = Difference(), 0
    for (path, ours), (_, theirs) in zip(got, expected, strict=True):
        if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor)):
            if type(ours) is not type(theirs) or ours != theirs:
                problem = f"output{path} is {ours!r:.40}, not {theirs!r:.40}"
                return Difference(math.inf, output=path, problem=problem)
        elif ours.shape != theirs.shape:
            problem = f"output{path} has the shape {list(ours.shape)}, not {list(theirs.shape)}"
            return Difference(math.inf, output=path, problem=problem)
        elif ours.numel():
            found = _compare(path, ours, theirs, allowed)
            flushed += found.flushed
            worst = found if found.error >= worst.error else worst
    worst.flushed = flushed
    return worst
