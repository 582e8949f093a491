"""The padding in the user's own batches, and what sorting the samples by length would spare."""

import functools
import itertools
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.calls.trees import tensors
from torchmedic.records.observation import Cure, Padding
from torchmedic.worker.call import Call
from torchmedic.worker.profile import rates
from torchmedic.worker.profile.batches import across
from torchmedic.worker.profile.cures.compare import likeness
from torchmedic.worker.profile.masks import find_real_positions

# With less padding than this there is nothing worth timing.
_LEAST_SHARE = 0.1
# One large batch has nothing to be sorted into, unless it is split.
_LEAST_BATCHES = 4
# The fewest batches through whose times a line is drawn for the others.
_LEAST_TIMED = 6
# A batch with this many times the positions of a middling one is large.
_LARGE = 2


@dataclass(frozen=True)
class _Sample:
    request: int
    row: int
    # Its real positions, in the request that it came in.
    span: slice

    @property
    def length(self) -> int:
        return int(self.span.stop - self.span.start)


class _Batches:
    """The user's requests, from whose rows new batches are made."""

    def __init__(self, calls: Sequence[Call], masks: list[Tensor]) -> None:
        self.calls, self.masks = calls, masks
        self.samples = []
        for request, mask in enumerate(masks):
            for row, real in enumerate(mask):
                places = real.nonzero().flatten().tolist() or [0]
                self.samples.append(_Sample(request, row, slice(places[0], places[-1] + 1)))
        self.on_the_left = any(sample.span.start for sample in self.samples)

    def span_in(self, batch: list[_Sample], sample: _Sample) -> slice:
        width = max(each.length for each in batch)
        return slice(width - sample.length, width) if self.on_the_left else slice(sample.length)

    def join(self, batch: list[_Sample]) -> Call:
        """`batch` as one request, padded to its own longest sample."""
        return across(functools.partial(self._join_argument, batch), self.calls)

    def _join_argument(self, batch: list[_Sample], values: Sequence[Any]) -> Any:
        pairs = list(zip(values, self.masks, strict=True))
        if not all(isinstance(v, Tensor) and v.shape[:1] == mask.shape[:1] for v, mask in pairs):
            return values[0]
        rows = [values[sample.request][sample.row] for sample in batch]
        if any(value.shape[:2] != mask.shape for value, mask in pairs):
            return torch.stack(rows)
        # What the user's own padding holds.
        filler = next(value[~mask][0] for value, mask in pairs if not mask.all())
        joined = filler.expand(len(batch), max(s.length for s in batch), *filler.shape).clone()
        for target, row, sample in zip(joined, rows, batch, strict=True):
            target[self.span_in(batch, sample)] = row[sample.span]
        return joined


def measure_padding(
    model: nn.Module, calls: Sequence[Call], seconds: float, latency: float
) -> Padding | None:
    if any(call.method != "forward" for call in calls):
        return None  # Batches are regrouped as arguments of `forward`.
    argument, masks = find_real_positions(model, calls)
    positions = sum(mask.numel() for mask in masks)
    real = sum(int(mask.sum()) for mask in masks)
    if not masks or real > (1 - _LEAST_SHARE) * positions:
        return None
    batches = _Batches(calls, masks)
    ordered = sorted(batches.samples, key=lambda sample: sample.length)
    count = min(len(ordered), max(len(calls), _LEAST_BATCHES))
    edges = [len(ordered) * index // count for index in range(count + 1)]
    groups = [ordered[start:end] for start, end in itertools.pairwise(edges)]
    sizes = [len(group) * group[-1].length for group in groups]
    padding = Padding(
        argument, len(calls), len(ordered), positions, positions - real, count, sum(sizes) - real
    )
    if latency > seconds:
        return padding
    change = "sort the samples by length, and pad each batch only to its own longest"
    try:
        equal, error = _check(model, batches, groups)
        if not equal:
            return replace(padding, cure=Cure(change, equal=False, error=error))
        jobs = [(mask.numel(), call) for mask, call in zip(masks, calls, strict=True)]
        jobs += [(size, batches.join(group)) for size, group in zip(sizes, groups, strict=True)]
        times, estimated = _time_all(model, jobs, seconds)
    except Exception:  # The arguments are tied to each other in a way that we did not see.
        return padding
    speedup = sum(times[: len(calls)]) / sum(times[len(calls) :])
    return replace(padding, cure=Cure(change, speedup, error=error), estimated=estimated)


def _check(model: nn.Module, batches: _Batches, groups: list[list[_Sample]]) -> tuple[bool, float]:
    """Whether a sample that loses much of its padding keeps its outputs, at its real positions."""

    def loss_for_the_cost(pair: tuple[list[_Sample], _Sample]) -> float:
        mask = batches.masks[pair[1].request]
        return (mask.shape[1] - pair[0][-1].length) / mask.numel()

    pairs = [(group, sample) for group in groups for sample in group]
    group, sample = max(pairs, key=loss_for_the_cost)
    rows, width = batches.masks[sample.request].shape
    expected, got = [], []
    old_outputs = tensors(batches.calls[sample.request].copy().to(model))
    for old, new in zip(old_outputs, tensors(batches.join(group).to(model)), strict=True):
        if old.shape[:1] == (rows,) and new.shape[:1] == (len(group),):
            old, new = old[sample.row], new[group.index(sample)]
            for dim in range(old.dim()):
                if (old.shape[dim], new.shape[dim]) == (width, group[-1].length):
                    old = old[(slice(None),) * dim + (sample.span,)]
                    new = new[(slice(None),) * dim + (batches.span_in(group, sample),)]
            if old.shape == new.shape:
                expected.append(old)
                got.append(new)
    if not expected:
        raise ValueError("no output has a row for each sample")
    return likeness(expected, got)


def _time_all(
    model: nn.Module, jobs: list[tuple[int, Call]], seconds: float
) -> tuple[list[float], bool]:
    """The time of each job, given with its positions, and whether some had to be estimated."""
    order = list(range(len(jobs)))
    random.Random(0).shuffle(order)
    # The largest batches come last, so that it is they that are estimated if time runs out.
    middle = statistics.median(size for size, _ in jobs)
    order.sort(key=lambda index: jobs[index][0] > _LARGE * middle)
    deadline, clock = time.perf_counter() + seconds, rates.steady_clock()
    times: dict[int, float] = {}
    for index in order:
        sizes = {jobs[timed][0] for timed in times}
        if len(times) >= _LEAST_TIMED and len(sizes) > 1 and time.perf_counter() > deadline:
            break
        times[index] = rates.once(functools.partial(jobs[index][1].copy().to, model), clock)
    if len(times) == len(jobs):
        return [times[index] for index in range(len(jobs))], False
    slope, base = statistics.linear_regression([jobs[i][0] for i in times], list(times.values()))
    floor = min(times.values())
    return [times.get(i, max(floor, base + slope * size)) for i, (size, _) in enumerate(jobs)], True
