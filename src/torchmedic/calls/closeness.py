"""How far a graph's tensor is from the Python's, judged element by element."""

import math

import torch
from torch import Tensor

# A fill value, or one huge activation, must not excuse errors in the other elements. So the scale
# is at most this many times a typical element.
_MAX_SPREAD = 100
_SAMPLED_ELEMENTS = 4096
_PART_ELEMENTS = 2**20


def _scale(expected: Tensor) -> float:
    step = max(1, expected.numel() // _SAMPLED_ELEMENTS) | 1
    sample = expected[::step].abs()
    sample = sample[sample.isfinite() & (sample > 0)]
    if not sample.numel():
        return float(expected.abs().nan_to_num(0, 0).max())
    return min(float(sample.max()), _MAX_SPREAD * float(sample.median()))


def relative_error(got: Tensor, expected: Tensor) -> float:
    """The worst difference, over the element's own size plus the tensor's scale.

    It is infinite where a NaN or an infinity is lost or gained, and 1 if any integers differ.
    """
    if got.shape != expected.shape:
        return math.inf
    got, expected = (each.detach().flatten() for each in (got, expected))
    if expected.is_complex():
        got, expected = (torch.view_as_real(each).flatten() for each in (got, expected))
    if not expected.is_floating_point() or not expected.numel():
        return 0.0 if torch.equal(got, expected) else 1.0
    wide = torch.promote_types(expected.dtype, torch.float32)
    scale, worst = max(_scale(expected), torch.finfo(torch.float32).tiny), 0.0
    for ours, theirs in zip(got.split(_PART_ELEMENTS), expected.split(_PART_ELEMENTS), strict=True):
        ours, theirs = ours.to(wide), theirs.to(wide)
        gaps = (ours - theirs).abs_().div_(theirs.abs().add_(scale))
        if not math.isfinite(largest := float(gaps.max())):
            same = (ours == theirs) | (ours.isnan() & theirs.isnan())
            largest = float(gaps.nan_to_num_(math.inf, math.inf).masked_fill_(same, 0).max())
        worst = max(worst, largest)
    return worst
