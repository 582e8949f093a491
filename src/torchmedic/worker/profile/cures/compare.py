"""Runs a cure against the code that it would replace."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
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


def compare(candidate: Candidate, seconds: float, in_model: float = math.inf) -> Cure:
    """Check the results, then time the two sides in turns. A cure that differs is not timed.

    Alone, the original may be slower than it was `in_model`, as when it gets more page faults.
    The shorter time counts, so that this does not flatter the cure.
    """
    start = time.perf_counter()
    equal, error = difference(
        *(flat_tensors([run()]) for run in (candidate.original, candidate.cured))
    )
    if not equal:
        return Cure(candidate.change, equal=False, error=error)
    before, after = race(candidate.original, candidate.cured, start + seconds - time.perf_counter())
    before = min(in_model, before)
    return Cure(candidate.change, before / after, error=error, seconds=before)


def race(
    original: Callable[[], object],
    cured: Callable[[], object],
    seconds: float,
    around_original: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> tuple[float, float]:
    """The shortest time of each, in turns. Both must have run before."""
    clock, deadline = rates.steady_clock(), time.perf_counter() + seconds
    before, after = math.inf, math.inf
    for rounds in range(1, _MOST_ROUNDS + 1):
        with around_original():
            before = min(before, rates.once(original, clock))
        after = min(after, rates.once(cured, clock))
        if time.perf_counter() > deadline and (rounds >= _LEAST_ROUNDS or before > _LONG_SECONDS):
            break
    return before, after
