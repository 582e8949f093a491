"""What one untimed call of a variant gives, holds and runs."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.calls.difference import dense, flatten
from torchmedic.calls.layout import FORMATS
from torchmedic.calls.trees import tensors
from torchmedic.records.protocol.measure import InspectOutput, OutputInfo
from torchmedic.worker.call import Call
from torchmedic.worker.handlers import handles
from torchmedic.worker.load.training import TrainingStep
from torchmedic.worker.measure.heap import heap_peak
from torchmedic.worker.measure.timing import grad_mode
from torchmedic.worker.profile.onednn_log import watch_kernels
from torchmedic.worker.settling import graphs_of, operator_of, time_nodes
from torchmedic.worker.state import State

_OPERATORS_KEPT = 8


def _form(output: Tensor) -> dict[str, Any]:
    strided = output.layout == torch.strided
    last = output.dim() in FORMATS and strided
    return {
        "shape": list(output.shape),
        "strides": list(output.stride()) if strided else None,
        "blocked": output.is_mkldnn,
        "channels_last": last and output.is_contiguous(memory_format=FORMATS[output.dim()]),
    }


def _rows(operators: Iterable[tuple[str, int, float]]) -> list[dict[str, Any]]:
    longest = sorted(operators, key=lambda row: -row[2])[:_OPERATORS_KEPT]
    return [{"operator": name, "calls": calls, "self_time": s} for name, calls, s in longest]


def _profile(run: Callable[[], object]) -> dict[str, Any]:
    with torch.autograd.profiler.profile() as profiler:
        run()
    with watch_kernels() as kernels:
        run()
    rows = _rows((e.key, e.count, e.self_cpu_time_total / 1e6) for e in profiler.key_averages())
    return {"profile": rows, "kernel": ", ".join(kernels)}


def _profile_graphs(model: nn.Module, call: Call) -> dict[str, Any]:
    """torch's profiler would keep the graphs off, and show the Python in their place."""
    nodes, seconds = time_nodes(model, call)[0], Counter[str]()
    for node, taken in nodes.items():
        seconds[operator_of(node)] += taken
    calls = Counter(map(operator_of, nodes))
    rows = _rows((name, calls[name], taken) for name, taken in seconds.items())
    return {"profile": rows, "kernel": rows[0]["operator"] if rows else ""}


@handles(InspectOutput)
def inspect(state: State, profile: bool) -> OutputInfo:
    model = TrainingStep(state.model) if state.workload.train else state.model
    first, second, *more = (state.prepare(state.requests.get(0)) for _ in range(2 + 2 * profile))
    with grad_mode(state):
        returned = first.to(model)
        # NumPy's arrays count as tensors, and an answer in words has no form to describe.
        output = (tensors(returned) or tensors(flatten(returned)) or [torch.zeros(())])[0]
        del returned
        # The first call also built kernels, which are kept.
        _, peak = heap_peak(lambda: second.to(model))
        details = {"output": _form(output)}
        if profile and graphs_of(model):
            details |= _profile_graphs(model, more.pop())
        elif profile:
            details |= _profile(lambda: more.pop().to(model))
        return OutputInfo(peak, float(dense(output).max()), details)
