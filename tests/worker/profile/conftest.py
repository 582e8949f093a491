from functools import partial
from types import SimpleNamespace

import pytest

from torchmedic.worker.profile import rates, timer


class Clock:
    """Time that passes only where a model says so."""

    def __init__(self):
        self.now = 0.0

    def __call__(self):
        self.now += 1e-9
        return self.now


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """These models' operators take microseconds, so noise would choose the slowest of them."""
    clock = Clock()
    once = partial(rates.once, clock=clock)
    monkeypatch.setattr(timer, "time", SimpleNamespace(perf_counter=clock))
    monkeypatch.setattr(timer, "rates", SimpleNamespace(faults=lambda: 0, once=once))
    monkeypatch.setattr(timer, "_MOST_CALLS", 3)
    return clock
