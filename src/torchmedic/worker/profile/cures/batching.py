"""Serves calls of one sample each as batches of several sizes."""

import functools
import itertools
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.calls.trees import tensors
from torchmedic.records.observation import Cure
from torchmedic.worker.call import Call
from torchmedic.worker.profile.batches import across, cropped, is_texts, numbers
from torchmedic.worker.profile.cures.compare import Candidate, likeness, race

_SIZES = (4, 16, 64, 256)
# One sample has a first dimension of 1, or is a bare vector or image, as torch's layers allow.
_RANKS_OF_A_SAMPLE = (1, 3)
# A larger batch needs more memory and patience, so it has to gain this much more.
_WORTH_A_LARGER = 1.1


def best_batch(
    model: nn.Module, calls: Sequence[Call], most: int, seconds: float
) -> tuple[int, Cure] | None:
    """The size that did best, of those up to `most` that give each sample its own output."""
    calls = random.Random(0).sample(calls, len(calls))
    inputs = tensors(calls[0])
    stacks = bool(inputs) and inputs[0].shape[:1] != (1,)
    if stacks and inputs[0].dim() not in _RANKS_OF_A_SAMPLE:
        return None
    best, deadline = None, time.perf_counter() + seconds
    # The model may refuse a batch in any way.
    with suppress(Exception):
        for size in (size for size in _SIZES if size <= most):
            chosen = list(itertools.islice(itertools.cycle(calls), size))
            cure = _try_batch(model, chosen, stacks, seconds / len(_SIZES))
            if not cure.equal or (best and cure.speedup < _WORTH_A_LARGER * best[1].speedup):
                break
            best = size, cure
            if time.perf_counter() > deadline:
                break
    return best


def _try_batch(model: nn.Module, calls: list[Call], stacks: bool, seconds: float) -> Cure:
    batch = across(functools.partial(_join, stacks), calls)
    together, expected, got = numbers(batch.copy().to(model)), [], []
    for index, call in enumerate(calls):
        for whole, alone in zip(together, numbers(call.copy().to(model)), strict=True):
            expected.append(alone)
            got.append(_row(whole, index, alone))
    equal, error = likeness(expected, got)
    lengths_differ = len({tuple(t.shape for t in tensors(call)) for call in calls}) > 1
    change = "padded batches" if lengths_differ else "batches"
    if not equal:
        return Cure(change, equal=False, error=error)
    both = Candidate(change, lambda: [call.to(model) for call in calls], lambda: batch.to(model))
    return replace(race(both, seconds), error=error)


def _row(whole: Tensor, index: int, alone: Tensor) -> Tensor:
    row = whole[index] if whole.dim() > alone.dim() else whole[index : index + 1]
    return cropped(row, alone.shape)


def _join(stacks: bool, values: Sequence[Any]) -> Any:
    """Shorter samples are padded with zeros, which is right for a mask too."""
    first = values[0]
    if isinstance(first, str) and len(set(values)) > 1:
        return list(values)
    if is_texts(first):
        return [text for [text] in values]
    if not isinstance(first, Tensor) or not first.dim():
        return first
    rows = list(values) if stacks else [row for [row] in values]
    if all(row.shape == rows[0].shape for row in rows):
        return torch.stack(rows)
    batch = first.new_zeros(len(rows), *map(max, zip(*(row.shape for row in rows), strict=True)))
    for target, row in zip(batch, rows, strict=True):
        cropped(target, row.shape).copy_(row)
    return batch
