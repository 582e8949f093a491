"""Which kernel suits each layer. Layers are timed in place, where they meet the real caches.

These times only steer: what they choose is then raced and gated like any other variant.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchmedic.core.protocol.measure import ChooseKernels
from torchmedic.core.records import Layers, Variant
from torchmedic.rewrite.nested import tensors
from torchmedic.rewrite.plan import Plan
from torchmedic.rewrite.tuning import plan_of, tune
from torchmedic.worker.handlers import handles
from torchmedic.worker.hooks import tapped
from torchmedic.worker.load.requests import Call
from torchmedic.worker.state import State

# Another kernel must beat oneDNN's by more than the noise of so few calls.
_WORTH = 0.93
_MOST_CALLS = 30


def _plan(model: nn.Module, variant: Variant) -> Plan:
    plan = plan_of(tune(model, variant))
    assert plan is not None
    return plan


def _layers(plan: Plan) -> dict[nn.Module, str]:
    packed = {layer.name for layer in plan.packed_layers()}
    return {m: origin.name for m, origin in plan.origins.items() if origin.name in packed}


def _times(plan: Plan, model: nn.Module, call: Call) -> dict[str, float]:
    names, times = _layers(plan), defaultdict[str, float](float)

    def tap(module: nn.Module, forward: Callable[..., Any], call: Call) -> Any:
        start = time.perf_counter()
        output = call.to(forward)
        times[names[module]] += time.perf_counter() - start
        return output

    with tapped(names, tap), torch.inference_mode():
        call.copy().to(model)
    return times


def _weighted_median(pairs: list[tuple[float, float]]) -> float:
    """Of (value, weight) pairs: large requests count for more, and a burst of noise for little."""
    half = sum(weight for _, weight in pairs) / 2
    for value, weight in sorted(pairs):
        if (half := half - weight) <= 0:
            return value
    return 1.0


@handles(ChooseKernels)
def choose(state: State, variant: Variant, seconds: float) -> Layers:
    """A `kernel` hint for each layer that has a choice, under knobs that include prepacking."""
    usual = _plan(state.original, variant)
    linears = [layer for layer in usual.packed_layers() if layer.geometry is None]
    # Layers of one shape share their samples and their choice.
    kinds = {
        layer.name: repr((layer.module.weight.shape, layer.options.input_shape))
        for layer in linears
    }
    rivals = []
    for kernel in ("torch", "conv") if kinds else ():
        hinted = variant.with_layers({name: {"kernel": kernel} for name in kinds})
        plan = _plan(state.original, hinted)
        rivals.append((dict.fromkeys(kinds, kernel), plan, plan.root))

    model, ratios = usual.root, defaultdict[tuple[str, str], list[tuple[float, float]]](list)
    pace, deadline = 0.0, time.perf_counter() + seconds
    for index in range(-1, _MOST_CALLS if rivals else -1):
        # The first call builds kernels, and is not counted.
        call = state.requests.get(index) if index >= 0 else state.requests.probe("random", "small")
        began, size = time.perf_counter(), sum(tensor.numel() for tensor in tensors(call))
        if index >= 2 and began + size * pace > deadline:
            continue
        before = _times(usual, model, call)
        for trial, plan, rival in rivals:
            after = _times(plan, rival, call)
            for name in trial.keys() & before.keys() if index >= 0 else ():
                ratios[kinds[name], trial[name]].append((after[name] / before[name], before[name]))
        pace = (time.perf_counter() - began) / max(1, size)
        if index >= 1 and time.perf_counter() > deadline:
            break

    best = defaultdict[str, tuple[float, str]](lambda: (_WORTH, "onednn"))
    for (kind, kernel), pairs in ratios.items():
        best[kind] = min(best[kind], (_weighted_median(pairs), kernel))
    chosen = {name: best[kinds[name]][1] for name in kinds}
    return {name: {"kernel": k} for name, k in chosen.items() if k != "onednn"}
