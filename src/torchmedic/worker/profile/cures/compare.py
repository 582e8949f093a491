"""Runs a cure against the code that it would replace."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from torchmedic.calls.difference import difference, flatten
from torchmedic.calls.trees import tensors
from torchmedic.records.observation import Cure
from torchmedic.worker.profile import rates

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


def likeness(expected: list[Tensor], got: list[Tensor]) -> tuple[bool, float]:
    """Whether rounding explains the difference, and its size. 1 stands for no likeness at all."""
    if not expected or len(expected) != len(got):
        return False, 1.0
    equal, largest = True, 0.0
    for reference, tensor in zip(expected, got, strict=True):
        found = difference(flatten(tensor), flatten(reference))
        if found.mismatched or not math.isfinite(found.error):
            return False, 1.0
        allowed = _HALF_ROUNDING if reference.element_size() < 4 else _ROUNDING
        equal, largest = equal and found.error <= allowed, max(largest, found.error)
    return equal, largest


def compare(candidate: Candidate, seconds: float, in_model: float = math.inf) -> Cure:
    """Check the results, then time the two sides in turns. A cure that differs is not timed.

    Alone, the original may be slower than it was `in_model`, as when it gets more page faults.
    The shorter time counts, so that this does not flatter the cure.
    """
    start = time.perf_counter()
    equal, error = likeness(tensors(candidate.original()), tensors(candidate.cured()))
    if not equal:
        return Cure(candidate.change, equal=False, error=error)
    return replace(race(candidate, start + seconds - time.perf_counter(), in_model), error=error)


def race(
    candidate: Candidate,
    seconds: float,
    in_model: float = math.inf,
    around_original: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> Cure:
    """By the shortest time of each side, in turns. Both must have run before."""
    clock, deadline = rates.steady_clock(), time.perf_counter() + seconds
    before, after = in_model, math.inf
    for rounds in range(1, _MOST_ROUNDS + 1):
        with around_original():
            before = min(before, rates.once(candidate.original, clock))
        after = min(after, rates.once(candidate.cured, clock))
        if time.perf_counter() > deadline and (rounds >= _LEAST_ROUNDS or before > _LONG_SECONDS):
            break
    return Cure(candidate.change, before / after, seconds=before)
