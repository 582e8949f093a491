"""One block of timed calls."""

import time
from collections.abc import Iterator
from typing import Any

import torch

from torchmedic.rewrite.nested import tensors
from torchmedic.worker import memory
from torchmedic.worker.requests import Call
from torchmedic.worker.state import State


def _calls(state: State, start: int, count: int) -> Iterator[Call]:
    """A request that repeats is made once, unless the model writes to it."""
    call, versions = None, []
    for index in range(start, start + count):
        if call is None or [tensor._version for tensor in tensors(call)] != versions:
            with torch.inference_mode(False):
                call = state.prepare(state.requests.get(index))
            versions = [tensor._version for tensor in tensors(call)]
        yield call
        if not state.requests.repeats:
            call = None


def _time(state: State, call: Call) -> float:
    model, (args, kwargs) = state.model, call
    start = time.perf_counter()
    model(*args, **kwargs)
    return time.perf_counter() - start


def _primer(state: State) -> Call:
    """For untimed calls. It is none of the requests, so it warms no cache for one of them."""
    return state.prepare(state.requests.probe("random", "small"))


def settle() -> None:
    """Wait until this process's idle threads stop spinning and leave the cores to the next."""
    for _ in range(100 if torch.get_num_threads() > 1 else 0):
        used = time.process_time()
        time.sleep(0.005)
        if time.process_time() - used < 0.001:
            return


def warm_up(state: State) -> float:
    call = _primer(state) if state.requests.varying else state.prepare(state.requests.get(0))
    with torch.inference_mode():
        first = _time(state, call)
    settle()
    return first


def largest(state: State) -> None:
    """Serve the largest request, for its mark on peak memory."""
    with torch.inference_mode():
        _time(state, state.prepare(state.requests.probe("random", "large")))


def block(
    state: State, start: int, count: int, replay: bool, lead: bool = True
) -> dict[str, list[Any]]:
    """Time `count` requests from `start`, after an untimed call if `lead`. A replay adds curves."""
    samples: dict[str, list[Any]] = {"latency": []}
    with torch.inference_mode():
        if lead and state.requests.varying:
            _time(state, _primer(state))
        untimed = lead and not state.requests.varying
        for call in _calls(state, start - untimed, count + untimed):
            samples["latency"].append(_time(state, call))
            if replay or state.requests.varying:
                samples.setdefault("elements", []).append(sum(t.numel() for t in tensors(call)))
            del call
            if replay:
                samples.setdefault("rss", []).append(memory.resident())
    del samples["latency"][:untimed]
    settle()
    return samples
