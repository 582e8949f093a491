"""Runs a cure against the code that it would replace."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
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
    is_half = any(t.is_floating_point() and t.element_size() < 4 for t in expected)
    found = difference(flatten(got), flatten(expected))
    if not expected or found.mismatched or not math.isfinite(found.error):
        return False, 1.0
    return found.error <= (_HALF_ROUNDING if is_half else _ROUNDING), found.error


def compare(candidate: Candidate, seconds: float, in_model: float = math.inf) -> Cure:
    """Check the results, then time the two sides in turns. A cure that differs is not timed.

    Alone, the original may be slower than it was `in_model`, as when it gets more page faults.
    The shorter time counts, so that this does not flatter the cure.
    """
    start = time.perf_counter()
    equal, error = likeness(tensors(candidate.original()), tensors(candidate.cured()))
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
