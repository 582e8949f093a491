"""A tuned model's graphs, once it has made them."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn

from torchmedic.runtime.context import MISMATCH, Policy
from torchmedic.runtime.model import runtime_of
from torchmedic.worker.call import Call
from torchmedic.worker.generation import first_steps

if TYPE_CHECKING:
    from torchmedic.graph.ir import Node
    from torchmedic.runtime.serving.graphs import Graphs
    from torchmedic.runtime.serving.version import Version

Result = TypeVar("Result")
# A worker checks and times the graphs by itself, and must not time the Python among them.
UNCHECKED = Policy(rechecks=False, verbosity="quiet")
# A model that is no single graph gets its graphs a level at a time, after up to three tries each.
_MAX_CALLS = 24
_MAX_ROUNDS = 8
# Of a generation: the prompt, and steps until one has met sizes and numbers that change.
_STEPS = 4


def attempts(model: nn.Module) -> int:
    """How often it has tried to make a graph."""
    runtime = runtime_of(model)
    return runtime.attempts if runtime else 0


def without_set_up(model: nn.Module, timed: Callable[[], Result]) -> Result:
    """What `timed` gives in a round that makes no graph. Making them for ever is a real cost."""
    for _ in range(_MAX_ROUNDS):
        before, result = attempts(model), timed()
        if attempts(model) == before:
            break
    return result


def settled(model: nn.Module, call: Callable[[], Result]) -> Result:
    """What `call` gives once it is served whole, or makes no more graphs."""
    runtime = runtime_of(model)
    if runtime is None:
        return call()
    counts = runtime.context.counts
    for _ in range(_MAX_CALLS):
        before, not_whole = runtime.attempts, counts.in_parts + counts.reasons.total()
        result = call()
        if runtime.attempts == before or counts.in_parts + counts.reasons.total() == not_whole:
            break
    return result


def switches_of(model: nn.Module) -> list[Callable[[], AbstractContextManager[Any]]]:
    """What its knobs set around each call, for a caller that needs it to hold for longer."""
    runtime = runtime_of(model)
    return runtime.contexts if runtime else []


def graphs_of(model: nn.Module) -> list["Graphs"]:
    """None for a model that the user has tuned, which looks after its own graphs."""
    runtime = runtime_of(model)
    return runtime.all_graphs() if runtime and runtime.context.policy == UNCHECKED else []


def versions_for(model: nn.Module, call: Call) -> list["Version"]:
    """The model's graphs, after it has settled on `call`."""
    runtime = runtime_of(model)
    if runtime is None or not runtime.wants_graphs:
        return []

    def make_call() -> None:
        own = first_steps(call.copy(), _STEPS) if call.generates else call.copy()
        with torch.inference_mode():
            own.to(model)

    settled(model, make_call)
    return [version for graphs in runtime.all_graphs() for version in graphs.versions]


def refusals(model: nn.Module) -> dict[str, str]:
    """By module: why it has no graph."""
    return {
        graphs.name: kind.refusal
        for graphs in graphs_of(model)
        for kind in graphs.kinds.values()
        if kind.refusal and not graphs.versions
    }


def mismatches(model: nn.Module) -> list[str]:
    """The innermost modules whose graphs the runtime has found to differ from their Python."""
    names = [
        graphs.name
        for graphs in graphs_of(model)
        if any(kind.refusal == MISMATCH for kind in graphs.kinds.values())
    ]
    return [name for name in names if not any(_is_within(other, name) for other in names)]


def _is_within(inner: str, outer: str) -> bool:
    return inner != outer and (not outer or inner.startswith(f"{outer}."))


def operator_of(node: "Node") -> str:
    layers = node.kwargs.get("layers", ())
    return str(layers[0].kernel.name if layers else node.name or node.op)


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
