"""Which kernel suits each layer.

The model runs on its requests. Where it reaches one layer of each kind, every candidate kernel
runs on that layer's input in turn, so each meets the real shapes, and weights that have left the
cache. These times only steer: the choice is then checked and timed like any other variant.
"""

import math
import time
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from torchmedic.calls.trees import tensors
from torchmedic.kernels.kernel import Kernel
from torchmedic.kernels.registry import candidates
from torchmedic.records.protocol.measure import ChooseKernels
from torchmedic.records.run import Layers, Variant
from torchmedic.runtime.native.stretches import layer_by_layer
from torchmedic.runtime.packed import PackedLayer
from torchmedic.runtime.tuning import plan_of, tune
from torchmedic.worker.handlers import handles
from torchmedic.worker.state import State

# To beat the noise of so few calls, a rival must take less than this share of the default kernel's
# time, and do so in most of the work.
_MAX_WINNING_RATIO = 0.93
_MOST_OF_THE_WORK = 0.7
# A rival that has been this much slower every time is not timed again.
_HOPELESS_RATIO = 1.5
_MIN_ROUNDS, _MAX_ROUNDS = 2, 15


class _Contest:
    """Stands in for the `run` of one layer's kernel, and times all candidates on each input."""

    def __init__(self, layer: PackedLayer, lean: bool) -> None:
        options, operation = layer.options, layer.operation()
        kinds = [
            kind
            for kind in candidates(operation, options.families)
            if kind.preference(operation) >= 0 and not (lean and kind.grows_weights)
        ]
        # The first is the default, which the others must beat.
        kinds.sort(key=lambda kind: kind.preference(operation) == 0)
        self.kernels = [kind(operation, options.prepack) for kind in kinds]
        self.ratios: dict[Kernel, list[tuple[float, float]]] = defaultdict(list)
        self.is_counting = False
        self._calls = 0
        self._must_be_contiguous = layer.geometry is not None and not options.channels_last
        self._own_run = layer.kernel.run
        vars(layer.kernel)["run"] = self.run

    def run(self, x: Tensor, residual: Any, may_overwrite_residual: bool) -> Tensor | None:
        # The first kernel of a turn finds colder caches than the rest, so each is first in turn.
        self._calls += 1
        first = self._calls % len(self.kernels)
        times = {
            kernel: self._time(kernel, x, residual, may_overwrite_residual)
            for kernel in self.kernels[first:] + self.kernels[:first]
        }
        default_time = times[self.kernels[0]]
        if self.is_counting and default_time < math.inf:
            # The best time says how large the input is, and is the least disturbed by noise.
            work = min(times.values())
            for rival in self.kernels[1:]:
                self.ratios[rival].append((times[rival] / default_time, work))
        return self._own_run(x, residual, may_overwrite_residual)

    def _time(self, kernel: Kernel, x: Tensor, residual: Any, may_overwrite: bool) -> float:
        if may_overwrite and isinstance(residual, Tensor):
            residual = residual.clone()
        start = time.perf_counter()
        output = kernel.run(x, residual, may_overwrite)
        if output is None:
            return math.inf
        if self._must_be_contiguous:
            output.contiguous()
        return time.perf_counter() - start

    def drop_hopeless_rivals(self) -> None:
        for rival, pairs in list(self.ratios.items()):
            if len(pairs) >= _MIN_ROUNDS and min(pairs)[0] > _HOPELESS_RATIO:
                self.kernels.remove(rival)
                del self.ratios[rival]

    def winner(self) -> Kernel:
        best, best_ratio = self.kernels[0], _MAX_WINNING_RATIO
        for rival, pairs in self.ratios.items():
            ratio = _weighted_quantile(pairs, _MOST_OF_THE_WORK)
            if ratio < best_ratio:
                best, best_ratio = rival, ratio
        return best


def _weighted_quantile(pairs: list[tuple[float, float]], share: float) -> float:
    """Of (value, weight) pairs: the value that `share` of the weight does not exceed."""
    left = share * sum(weight for _, weight in pairs)
    for value, weight in sorted(pairs):
        left -= weight
        if left < 0:
            return value
    return 1.0


def _kind_of(layer: PackedLayer) -> str:
    """Layers of one kind share their choice."""
    shapes = layer.module.weight.shape, layer.options.input_shape
    return repr((shapes, layer.geometry, layer.dtype, layer.activation))


@handles(ChooseKernels)
def choose(state: State, variant: Variant, seconds: float, lean: bool = False) -> Layers:
    deadline = time.perf_counter() + seconds
    model = tune(state.original, variant)
    plan = plan_of(model)
    assert plan is not None
    with torch.inference_mode():
        # Some blocks are traced, and their kernels built, only on their first call.
        state.requests.probe("random", "small").copy().to(model)

    layers = [layer for layer in plan.packed_layers() if layer.options.kind is None]
    contests: dict[str, _Contest] = {}
    with torch.no_grad():
        for layer in layers:
            if _kind_of(layer) not in contests:
                contests[_kind_of(layer)] = _Contest(layer, lean)
    if any(len(contest.kernels) > 1 for contest in contests.values()):
        _run_rounds(state, model, list(contests.values()), deadline)

    hints = {}
    for layer in layers:
        winner = contests[_kind_of(layer)].winner()
        if winner.name != layer.kernel.name:
            hints[layer.name] = {"kernel": winner.name}
    return hints


def _run_rounds(
    state: State, model: torch.nn.Module, contests: list[_Contest], deadline: float
) -> None:
    with torch.inference_mode(), layer_by_layer():
        # Each rival's first call does work that no later one repeats.
        state.requests.probe("random", "small").copy().to(model)
        for contest in contests:
            contest.is_counting = True

        seconds_per_element = 0.0
        for index in range(_MAX_ROUNDS):
            call = state.requests.get(index).copy()
            start, elements = time.perf_counter(), sum(x.numel() for x in tensors(call))
            if index >= _MIN_ROUNDS and start + elements * seconds_per_element > deadline:
                continue
            call.to(model)
            seconds_per_element = (time.perf_counter() - start) / max(1, elements)
            for contest in contests:
                contest.drop_hopeless_rivals()
