"""Runs a cure against the code that it would replace."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmedic.records.observation import Cure
from torchmedic.worker.profile import rates
from torchmedic.worker.profile.tracing import flat_tensors

# The difference, relative to the largest value, that another order of summing may make.
_ROUNDING = 1e-4
_HALF_ROUNDING = 2e-2
_LEAST_ROUNDS, _MOST_ROUNDS = 2, 15
# A call this long is steady enough to be timed just once.
_LONG_SECONDS = 0.25


class Candidate(NamedTuple):
    """`change` says in the user's terms what `cured` does in place of `original`."""

    change: str
    original: Callable[[], Any]
    cured: Callable[[], Any]


def difference(expected: list[Tensor], got: list[Tensor]) -> tuple[bool, float]:
    """Whether rounding explains the difference, and its size. 1 stands for no likeness at all."""
    if not expected or [t.shape for t in expected] != [t.shape for t in got]:
        return False, 1.0
    equal, largest = True, 0.0
    for reference, tensor in zip(expected, got, strict=True):
        if not reference.is_floating_point():
            error, allowed = float(not torch.equal(reference, tensor)), 0.0
        else:
            error = _relative_error(reference, tensor)
            allowed = _HALF_ROUNDING if reference.element_size() < 4 else _ROUNDING
        equal, largest = equal and error <= allowed, max(largest, error)
    return equal, largest


def _relative_error(reference: Tensor, tensor: Tensor) -> float:
    finite = reference.isfinite()
    if not finite.any() or not torch.equal(finite, tensor.isfinite()):
        return float(reference.numel() > 0)
    scale = float(reference.where(finite, 0).abs().max())
    return float((reference - tensor).where(finite, 0).abs().max()) / (scale or 1.0)


def compare(candidate: Candidate, seconds: float, in_model: float) -> Cure:
    """Check the results, then time the two sides in turns. A cure that differs is not timed.

    Alone, the original may be slower than it was `in_model`, as when it gets more page faults.
    The shorter time counts, so that this does not flatter the cure.
    """
    clock = rates.steady_clock()
    deadline = time.perf_counter() + seconds
    start = clock()
    expected = candidate.original()
    middle = clock()
    got = candidate.cured()
    before, after = [middle - start], [clock() - middle]
    equal, error = difference(flat_tensors([expected]), flat_tensors([got]))
    if not equal:
        return Cure(candidate.change, equal=False, error=error)
    del expected, got
    least = 1 if before[0] > _LONG_SECONDS else _LEAST_ROUNDS
    while len(before) < least or (len(before) < _MOST_ROUNDS and time.perf_counter() < deadline):
        before.append(rates.once(candidate.original, clock))
        after.append(rates.once(candidate.cured, clock))
    original = min(in_model, *before)
    return Cure(candidate.change, original / min(after), error=error, seconds=original)
