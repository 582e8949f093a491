"""One block of timed calls."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from torchmedic.calls.trees import tensors
from torchmedic.records.model_info import is_generating
from torchmedic.records.protocol.measure import Samples, ServeLargest, TimeBlock, WarmUp
from torchmedic.worker import memory
from torchmedic.worker.call import Call, count_elements
from torchmedic.worker.generation import time_generation
from torchmedic.worker.handlers import handles
from torchmedic.worker.measure.callers import callers_of
from torchmedic.worker.measure.idle import settle
from torchmedic.worker.settling import without_set_up
from torchmedic.worker.state import State


def _calls(state: State, start: int, count: int) -> Iterator[Call]:
    """A request that repeats is made once, unless the model writes to it or might."""
    call, versions = None, []
    for index in range(start, start + count):
        if call is None or [tensor._version for tensor in tensors(call)] != versions:
            with torch.inference_mode(False):
                call = state.prepare(state.requests.get(index))
            versions = [tensor._version for tensor in tensors(call)]
        yield call
        if not (state.requests.repeats and call.is_flat):
            call = None


def _time(state: State, call: Call) -> float:
    entry, args, kwargs = call.entry(state.model), call.args, call.kwargs
    start = time.perf_counter()
    entry(*args, **kwargs)
    return time.perf_counter() - start


def _primer(state: State) -> Call:
    """For untimed calls. It is none of the requests, so it warms no cache for one of them."""
    return state.prepare(state.requests.probe("random", "small"))


def grad_mode(state: State) -> AbstractContextManager[Any]:
    return torch.enable_grad() if state.workload.train else torch.inference_mode()


def serve(state: State, call: Call) -> float:
    """The seconds of one call, on any thread. Each has a gradient mode of its own."""
    with grad_mode(state):
        return _time(state, call)


@handles(WarmUp)
def warm_up(state: State) -> float:
    call = _primer(state) if state.requests.varying else state.prepare(state.requests.get(0))
    if state.workload.callers > 1:
        copies = [call.copy() for _ in range(state.workload.callers)]
        first = callers_of(state.workload).map(partial(serve, state), copies)[0]
    else:
        first = serve(state, call)
    settle()
    return first


@handles(ServeLargest)
def largest(state: State) -> None:
    with grad_mode(state):
        _time(state, state.prepare(state.requests.probe("random", "large")))


def _block_on_threads(state: State, start: int, count: int, replay: bool) -> Samples:
    calls = [state.prepare(state.requests.get(index)) for index in range(start, start + count)]

    def serve_and_weigh(call: Call) -> tuple[float, int]:
        return serve(state, call), memory.resident() if replay else 0

    began = time.perf_counter()
    served = callers_of(state.workload).map(serve_and_weigh, calls)
    elapsed = time.perf_counter() - began
    samples: Samples = {"latency": [latency for latency, _ in served]}
    if state.workload.at_once > 1:
        samples["elapsed"] = [elapsed]
    if replay or state.requests.varying:
        samples["elements"] = list(map(count_elements, calls))
    if replay:
        samples["rss"] = [resident for _, resident in served]
    settle()
    return samples


@handles(TimeBlock)
def block(state: State, start: int, count: int, replay: bool, lead: bool) -> Samples:
    if state.workload.callers > 1:
        return without_set_up(state.model, lambda: _block_on_threads(state, start, count, replay))
    return without_set_up(state.model, lambda: _block(state, start, count, replay, lead))


def _block(state: State, start: int, count: int, replay: bool, lead: bool) -> Samples:
    samples: Samples = {"latency": []}
    with grad_mode(state):
        if lead and state.requests.varying:
            _time(state, _primer(state))
        untimed = lead and not state.requests.varying
        for index, call in enumerate(_calls(state, start - untimed, count + untimed), -untimed):
            if index < 0:
                _time(state, call)
            elif any(map(is_generating, state.requests.methods)):
                timed = time_generation(state.model, call, seed=start + index)
                samples["latency"].append(timed.latency)
                samples.setdefault("first_token", []).append(timed.first_token)
                samples.setdefault("tokens", []).append(timed.tokens)
            else:
                samples["latency"].append(_time(state, call))
            if replay or state.requests.varying:
                samples.setdefault("elements", []).append(count_elements(call))
            del call
            if replay:
                samples.setdefault("rss", []).append(memory.resident())
    settle()
    return samples
