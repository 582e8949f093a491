"""Tensors that a model keeps from one request to the next."""

import gc
import time
from collections import deque

from torch import nn

from torchmedic.calls.trees import tensors
from torchmedic.records.observation import Leak
from torchmedic.worker.profile.memory_tracker import MemoryTracker, size_of
from torchmedic.worker.profile.timer import time_once
from torchmedic.worker.profile.tracing import Subject

# Fewer calls cannot tell a leak from a state that is replaced, or a short history.
_LEAST_REPEATS = 4
_MOST_REPEATS = 300


def find_leak(subject: Subject, memory: MemoryTracker, seconds: float) -> Leak | None:
    """Repeat the request while live memory rises. `memory` has followed the calls so far."""
    gc.freeze()  # The collector then passes over the million objects that torch's import left.
    try:
        return _repeat(subject, memory, time.perf_counter() + seconds)
    finally:
        gc.unfreeze()


def _repeat(subject: Subject, memory: MemoryTracker, deadline: float) -> Leak | None:
    before, totals = _held(subject.model), [memory.total]
    while len(totals) <= _LEAST_REPEATS or (
        len(totals) <= _MOST_REPEATS and time.perf_counter() < deadline
    ):
        time_once(subject, memory)
        if len(totals) <= _LEAST_REPEATS:
            gc.collect()
        totals.append(memory.total)
        # Two calls back, since some models keep something on every other call.
        if len(totals) > 2 and totals[-1] <= totals[-3]:
            return None
    gc.collect()
    calls = len(totals) - 1
    each = (memory.total - totals[calls // 2]) / (calls - calls // 2)
    if each <= 0:
        return None
    grown = {key: size - before.get(key, 0) for key, size in _held(subject.model).items()}
    module, attribute = max(grown, key=lambda key: grown[key])
    if grown[module, attribute] < each * calls / 2:
        module, attribute = memory.live.most_common(1)[0][0], ""
    return Leak(module, attribute, each, calls)


def _held(model: nn.Module) -> dict[tuple[str, str], int]:
    """The bytes in each attribute of each module."""
    return {
        (name, attribute): size_of(tensors(list(value) if type(value) in (deque, set) else value))
        for name, module in model.named_modules()
        for attribute, value in (*vars(module).items(), *module._buffers.items())
        if not attribute.startswith(("_modules", "_parameters", "_buffers"))
    }
