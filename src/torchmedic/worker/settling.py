"""A tuned model's graphs, once it has made them."""

import time
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn

from torchmedic.runtime.context import Policy
from torchmedic.runtime.model import runtime_of
from torchmedic.worker.call import Call
from torchmedic.worker.state import State

if TYPE_CHECKING:
    from torchmedic.runtime.serving.version import Version

Result = TypeVar("Result")
# A worker checks and times the graphs by itself, and must not time the Python among them.
UNCHECKED = Policy(rechecks=False, verbosity="quiet")
# A model that is no single graph gets its graphs a level at a time.
_MAX_CALLS = 6


def settled(model: nn.Module, call: Callable[[], Result]) -> Result:
    """What `call` gives once it makes no more graphs."""
    runtime = runtime_of(model)
    if runtime is None:
        return call()
    counts = runtime.context.counts
    for _ in range(_MAX_CALLS):
        attempts, not_whole = runtime.attempts, counts.in_parts + counts.reasons.total()
        result = call()
        if runtime.attempts == attempts or counts.in_parts + counts.reasons.total() == not_whole:
            break
    return result


def typical_request(state: State) -> Call:
    return state.requests.probe("data" if state.requests.has_data else "random", "typical")


def versions_for(model: nn.Module, call: Call) -> list["Version"]:
    """The model's graphs, after it has settled on `call`."""
    runtime = runtime_of(model)
    if runtime is None or not runtime.wants_graphs:
        return []
    with torch.inference_mode():
        settled(model, lambda: call.copy().to(model))
    return [version for graphs in runtime.all_graphs() for version in graphs.versions]


def time_nodes(model: nn.Module, call: Call) -> tuple[Counter[Any], float]:
    """The seconds of each node of the graphs in one call, and those of the whole call."""
    runtime, seconds, request = runtime_of(model), Counter[Any](), call.copy()
    assert runtime
    runtime.context.seconds = seconds
    try:
        with torch.inference_mode():
            start = time.perf_counter()
            request.to(model)
            return seconds, time.perf_counter() - start
    finally:
        runtime.context.seconds = None
