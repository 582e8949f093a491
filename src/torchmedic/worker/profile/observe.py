"""Profiles a model. It runs in a worker of its own, so it affects no reported time or memory.

A model that takes seconds is called twice: once to see what runs, and once to time it.
"""

import itertools
from dataclasses import replace

import torch
from torch import Tensor, nn

from torchmedic.calls.trees import tensors
from torchmedic.kernels.onednn import operators as onednn
from torchmedic.kernels.sparse import own_tensors
from torchmedic.records.observation import Observation
from torchmedic.records.protocol.profile import Observe, Profile
from torchmedic.runtime.structure import dtype_name, float_dtype
from torchmedic.worker.handlers import handles
from torchmedic.worker.load.requests import Given
from torchmedic.worker.profile import onednn_costs, rates, reach, tables, training_mode
from torchmedic.worker.profile.causes import Causes
from torchmedic.worker.profile.leak_check import find_leak
from torchmedic.worker.profile.memory_tracker import size_of
from torchmedic.worker.profile.operators import OperatorProfiler
from torchmedic.worker.profile.padding import measure_padding
from torchmedic.worker.profile.sparse_weights import time_formats
from torchmedic.worker.profile.timer import time_once, time_operators
from torchmedic.worker.profile.tracing import Subject
from torchmedic.worker.settling import refusals
from torchmedic.worker.state import State

# The share of the allowance that each part may take. Few models need more than the first four.
_WARM_UP, _EXAMINING, _TIMING, _MACHINE = 0.05, 0.15, 0.3, 0.03
_SMALL_CHECK, _LARGE_CHECK = 0.1, 0.3
# The best of more products than fit in this time is no better.
_MOST_MACHINE_SECONDS = 0.15


@handles(Observe)
@torch.inference_mode()
def observe(
    state: State, seconds: float, baseline: bool, latency: float, check_mode: bool
) -> Profile:
    request = state.requests.own("typical")
    modules = dict(state.original.named_modules())
    subject = Subject(state.original if baseline else state.model, request)
    slow = latency > _EXAMINING * seconds
    if not slow:
        rates.fastest(lambda: request.copy().to(subject.model), _WARM_UP * seconds)

    causes = Causes(modules, _weights(subject, state.original))
    profiler = OperatorProfiler(subject, causes.finders if baseline else [], sample=slow)
    causes.see_output(profiler.profile(_EXAMINING * seconds), profiler.memory)
    seen = Observation(
        elements=sum(tensor.numel() for tensor in tensors(request)),
        weight_bytes=size_of(_weights(subject, state.original)),
        activation_bytes=profiler.memory.peak + size_of(tensors(request)),
        activation_module=profiler.memory.peak_module,
    )

    memory, left_alive = profiler.memory, profiler.memory.total if baseline else 0
    first = time_once(subject, memory if left_alive else None)
    if left_alive and (memory.total > left_alive or not slow):
        seen = replace(seen, kept=find_leak(subject, memory, _SMALL_CHECK * seconds))
    timings = time_operators(first, _TIMING * seconds, latency)
    if not baseline:
        timings = reach.time_graphs(subject, profiler, timings, _TIMING * seconds)
    seen = replace(
        seen,
        seconds=timings.seconds,
        layers=tables.by_layer(profiler, timings, modules, scan=baseline),
        operators=tables.by_operator(profiler, timings),
    )
    seen = _with_machine(seen, state.original, _MACHINE * seconds, baseline)
    if not baseline:
        unreached = {n: f"it has no graph, because {w}" for n, w in refusals(state.model).items()}
        return Profile(replace(seen, unreached=unreached), timings.spans)

    seen, limit = _with_checks(seen, state, profiler, seconds, slow), _LARGE_CHECK * seconds
    if check_mode:
        mode = training_mode.check_mode(subject.model, state.in_training, request, limit, latency)
        seen = replace(seen, training=mode)
    return Profile(causes.add_to(seen, profiler, timings, limit), timings.spans)


def _weights(subject: Subject, original: nn.Module) -> list[Tensor]:
    found = [tensor for module in subject.model.modules() for _, tensor in own_tensors(module)]
    # A quantized layer shows its weights only when it is saved.
    return found + [tensor for tensor in tensors(original.state_dict()) if tensor.is_quantized]


def _with_machine(
    seen: Observation, model: nn.Module, seconds: float, baseline: bool
) -> Observation:
    dtype, seconds = float_dtype(model) or torch.float32, min(seconds, _MOST_MACHINE_SECONDS)
    peak, narrow = rates.peak_gflops(seconds), {}
    if baseline and dtype == torch.float32:
        if onednn.supports(torch.bfloat16):
            narrow["bfloat16"] = rates.peak_gflops(seconds / 2, torch.bfloat16) / peak
        # On a busy machine, a plain layer may have had a better moment than the product did.
        peak = max([peak, *(layer.gflops or 0 for layer in seen.layers)])
    return replace(
        seen,
        threads=torch.get_num_threads(),
        dtype=dtype_name(dtype),
        native=dtype == torch.float32 or onednn.supports(dtype),
        peak_gflops=peak,
        contention=rates.contention(seconds),
        bandwidth=rates.bandwidth(),
        narrow_speedups=narrow,
        seconds_per_fault=rates.seconds_per_fault(),
    )


def _with_checks(
    seen: Observation, state: State, profiler: OperatorProfiler, seconds: float, slow: bool
) -> Observation:
    """A slow model's first call stands for the further calls that a quick one gets."""
    model, request = profiler.subject
    short, long = _SMALL_CHECK * seconds, _LARGE_CHECK * seconds
    repeated = fresh = [(profiler.events, seen.seconds)]
    if profiler.events and not slow:
        repeated = onednn_costs.log_calls(model, itertools.repeat(request), short)
    if not state.requests.varying:
        fresh = []
    elif not slow:
        shapes = onednn_costs.new_shapes(state.requests, request)
        fresh = onednn_costs.log_calls(model, shapes, short)
    padding = None
    if isinstance(state.requests, Given):
        padding = measure_padding(model, state.requests.calls, long, seen.seconds)
    reorders, share = onednn_costs.reorders(repeated)
    return replace(
        seen,
        reorders=reorders,
        reorder_share=share,
        churn=onednn_costs.kernel_builds(fresh),
        sparse=time_formats(model, profiler.columns, long),
        padding=padding,
    )
