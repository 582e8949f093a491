"""One worker's part in a window of serving, which all of a set-up's workers run at once."""

import itertools
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from torchmedic.records.protocol.measure import Footprint, ReadFootprint, ServeWindow, Window
from torchmedic.worker import memory
from torchmedic.worker.call import Call
from torchmedic.worker.handlers import handles
from torchmedic.worker.measure.callers import callers_of
from torchmedic.worker.measure.idle import settle
from torchmedic.worker.measure.timing import serve
from torchmedic.worker.settling import attempts
from torchmedic.worker.state import State


def _tickets(queue: str, start: int, count: int) -> Iterator[int]:
    """The requests that this worker takes from a shared queue. Appending to a file is atomic."""
    descriptor = os.open(queue, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        while (
            os.write(descriptor, b".") and (taken := os.lseek(descriptor, 0, os.SEEK_CUR)) <= count
        ):
            yield start + taken - 1
    finally:
        os.close(descriptor)


def _until(end: float, start: int) -> Iterator[int]:
    for index in itertools.count(start):
        yield index
        if time.monotonic() >= end:
            return


def _on_threads(state: State, indices: Iterator[int]) -> tuple[list[float], float]:
    """Each input is made while the calls before it run, so that gives no pause."""
    calls = (state.prepare(state.requests.get(index)) for index in indices)
    return callers_of(state.workload).map(partial(serve, state), calls), 0.0


@torch.inference_mode()
def _in_turn(state: State, indices: Iterator[int], same: Call | None) -> tuple[list[float], float]:
    """The latencies, and the seconds that went into making inputs."""
    latencies, making = [], 0.0
    for index in indices:
        asked = time.monotonic()
        call = same.copy() if same else state.prepare(state.requests.get(index))
        ready = time.monotonic()
        call.to(state.model)
        latencies.append(time.monotonic() - ready)
        making += ready - asked
    return latencies, making


@handles(ServeWindow)
def window(
    state: State, begin: float, seconds: float, queue: str, start: int, count: int | None
) -> Window:
    indices = _until(begin + seconds, start) if count is None else _tickets(queue, start, count)
    before, is_threaded = attempts(state.model), state.workload.callers > 1
    # Making an input would give the other workers a pause that a busy server does not.
    same = state.prepare(state.requests.get(0)) if state.requests.repeats else None
    time.sleep(max(0, begin - time.monotonic()))
    latencies, pause = (
        _on_threads(state, indices) if is_threaded else _in_turn(state, indices, same)
    )
    elapsed = time.monotonic() - begin - pause
    settle()
    return Window(latencies, elapsed, made_graphs=attempts(state.model) > before)


@handles(ReadFootprint)
def footprint(state: State) -> Footprint:
    with suppress(OSError, KeyError):
        text = Path("/proc/self/smaps_rollup").read_text()
        sizes = {name: int(kb) * 1024 for name, kb in re.findall(r"(\w+):\s+(\d+) kB", text)}
        own = sizes.get("Pss_Anon", sizes["Anonymous"])
        return Footprint(own, sizes["Rss"] - sizes["Anonymous"])
    return Footprint(memory.resident(), 0)
