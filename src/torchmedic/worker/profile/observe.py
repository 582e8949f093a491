"""Watch a variant at work. A worker that does this is never one that is measured."""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.core.observation import LayerProfile, Observation
from torchmedic.core.protocol.profile import Observe, Profile
from torchmedic.rewrite import layout, private
from torchmedic.rewrite.nested import tensors
from torchmedic.rewrite.structure import dtype_name, float_dtype
from torchmedic.rewrite.weights import own_tensors
from torchmedic.worker.handlers import handles
from torchmedic.worker.hooks import tapped
from torchmedic.worker.load.requests import Call
from torchmedic.worker.profile import leak_check, onednn_log, operators, rates
from torchmedic.worker.sparse import weights as sparsity
from torchmedic.worker.state import State

_MOST_CALLS = 25


class _Timeline:
    """Charges each stretch of a call, and its page faults, to the innermost module."""

    def __init__(self, state: State) -> None:
        self.model = state.model
        self.names = {module: origin.name for module, origin in state.origins.items()}
        self.stack = [""]
        self.spans: list[tuple[str, float, float]] = []
        self.seconds: dict[str, float] = {}
        self.faults: Counter[str] = Counter()
        self._mark = 0.0, 0

    def running(self) -> str:
        return self.stack[-1]

    def _charge(self) -> float:
        name, now, faults = self.stack[-1], time.perf_counter(), rates.faults()
        self.seconds[name] = self.seconds.get(name, 0) + now - self._mark[0]
        self.faults[name] += faults - self._mark[1]
        self._mark = time.perf_counter(), faults
        return now

    def tap(self, module: nn.Module, forward: Callable[..., Any], call: Call) -> Any:
        start = self._charge()
        self.stack.append(self.names[module])
        try:
            return call.to(forward)
        finally:
            end = self._charge()
            if name := self.stack.pop():
                self.spans.append((name, start, end))

    def record(self, call: Call) -> tuple[dict[str, float], Counter[str], list[Any]]:
        self.seconds, self.faults, self.spans = {}, Counter(), []
        self._mark = (start := time.perf_counter()), rates.faults()
        call.to(self.model)
        self.spans.append(("", start, self._charge()))
        spans = [(name, begin - start, end - begin) for name, begin, end in self.spans]
        return self.seconds, self.faults, spans


def _repeat(work: Callable[[], Any], seconds: float) -> list[Any]:
    """At least once, and again while another fits."""
    start, results = time.perf_counter(), [work()]
    while len(results) < _MOST_CALLS:
        if (time.perf_counter() - start) * (1 + 1 / len(results)) > seconds:
            break
        results.append(work())
    return results


@handles(Observe)
def watch(state: State, seconds: float, baseline: bool) -> Profile:
    """An `Observation`, and the spans of a middling call. It takes about `seconds`.

    A slow model runs four times at the least, and a `baseline` is also searched for bad habits.
    """
    call = state.requests.probe("data" if state.requests.has_data else "random", "typical")
    timeline, dtype = _Timeline(state), float_dtype(state.original) or torch.float32
    with torch.inference_mode():
        with tapped(timeline.names, timeline.tap):
            _repeat(lambda: timeline.record(call.copy()), seconds / 20)
            records = _repeat(lambda: timeline.record(call.copy()), seconds / 4)
            with onednn_log.listening() as events:
                given, counted = call.copy(), operators.Census(timeline.running, events)
                with counted:
                    given.to(state.model)
            kept = None
            if baseline and counted.live.total():
                kept = leak_check.kept(state.model, call, timeline.running, seconds / 6)
        layers = _layers(state, records, counted, baseline)
        # On a busy machine, a plain layer may have had a better moment than the product did.
        reached = [row.gflops or 0 for row in layers if baseline and dtype == torch.float32]
        seen = Observation(
            layers,
            seconds=sum(layer.seconds for layer in layers),
            elements=sum(tensor.numel() for tensor in tensors(call)),
            threads=torch.get_num_threads(),
            dtype=dtype_name(dtype),
            native=dtype == torch.float32 or private.supports(dtype),
            peak_gflops=max([rates.peak_gflops(min(0.3, seconds / 10)), *reached]),
            seconds_per_fault=rates.seconds_per_fault(),
            drops={name: sum(map(_restoring, shapes)) for name, shapes in counted.drops.items()},
            weight_bytes=operators.size_of(_weights(state)),
            activation_bytes=counted.peak + operators.size_of(tensors(call)),
            activation_module=counted.peak_module,
            kept=kept,
        )
        if baseline:
            reorders, share = _reorders(state, call, seconds / 10)
            seen = replace(
                seen,
                reorders=reorders,
                reorder_share=share,
                churn=leak_check.churn(state, call, seconds / 6)
                if state.requests.varying
                else None,
                sparse=sparsity.time_formats(state.model, counted.columns, seconds / 4),
                training=leak_check.training(state, call, seconds / 8),
            )
    records.sort(key=lambda record: sum(record[0].values()))
    return Profile(seen, records[len(records) // 2][2])


def _weights(state: State) -> list[Tensor]:
    modules = [*state.model.modules(), *state.origins]
    packed = [tensor for tensor in tensors(state.original.state_dict()) if tensor.is_quantized]
    return packed + [tensor for module in modules for _, tensor in own_tensors(module)]


def _layers(
    state: State, records: list[Any], counted: operators.Census, scan: bool
) -> list[LayerProfile]:
    """In the order in which they first ran. Medians pass over a call that was interrupted."""
    names = dict.fromkeys(name for seconds, _, _ in records for name in seconds)
    medians = {n: statistics.median(seconds.get(n, 0) for seconds, _, _ in records) for n in names}
    total, layers = sum(medians.values()), []
    modules = dict(state.original.named_modules())
    # A module that never ran alone, as in a fused transformer layer, leaves its weights above it.
    weights: dict[str, list[Tensor]] = {name: [] for name in names}
    for name, module in modules.items() if scan else ():
        while name not in names:
            name = name.rpartition(".")[0]
        weights[name] += [tensor for _, tensor in own_tensors(module)]
    for name, seconds in medians.items():
        tally = counted.tallies[name]
        kernel = tally.kernels.most_common(1)[0][0] if tally.kernels else ""
        subnormal, values = operators.count_subnormals(weights[name])
        layer = LayerProfile(
            name,
            type(modules.get(name)).__name__,
            seconds,
            seconds / total,
            kernel,
            tally.flops / seconds / 1e9 if tally.flops and seconds else None,
            operators.is_fallback(kernel),
            statistics.median(faults[name] for _, faults, _ in records),
            values,
            subnormal,
            tally.outputs,
            tally.subnormal_outputs,
        )
        layers.append(layer)
    return layers


def _reorders(state: State, call: Call, seconds: float) -> tuple[int, float]:
    """How many reorders a call makes, and their share of its time."""
    with onednn_log.listening() as events:

        def once() -> tuple[float, int]:
            given = call.copy()
            took = rates.fastest(lambda: given.to(state.model), 0)
            times = [e.seconds for e in events() if (e.action, e.primitive) == ("exec", "reorder")]
            return sum(times) / took, len(times)

        share, count = statistics.median_low(_repeat(once, seconds))
    return count, share


def _restoring(shape: torch.Size) -> float:
    tensor, form = torch.zeros(shape), layout.FORMATS[len(shape)]
    return min(rates.fastest(lambda: tensor.contiguous(memory_format=form), 0) for _ in range(2))
