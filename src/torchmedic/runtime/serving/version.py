"""One graph of a module, with what decides whether it may serve a call."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchmedic.graph.lower import LayerWatcher, lower
from torchmedic.graph.options import Options
from torchmedic.graph.trace.objects import Flat
from torchmedic.graph.trace.record import Recording, Trace
from torchmedic.runtime.context import Context
from torchmedic.runtime.serving.checks import paired_leaves, rounding_error
from torchmedic.runtime.serving.gradients import Gradients
from torchmedic.runtime.serving.scores import add_score

# Each check comes this many times as late as the one before.
_CHECK_SPACING = 8
# On a busy machine, one timing proves little.
_SLOWER_IN_A_ROW = 3


def exact(options: Options) -> Options:
    return replace(options, precision=None, dtype=None)


class Version:
    def __init__(self, trace: Trace, context: Context, on_backward: Callable[[], None]) -> None:
        """It starts with the exact graph, which can be held to the Python."""
        self.trace, self._context = trace, context
        self._flags = [weight.requires_grad for weight in trace.weights]
        takes_gradients = torch.is_grad_enabled() and any(trace.requires_grad)
        self._gradients = Gradients(trace, on_backward) if takes_gradients else None
        self.enters_inference_mode = (
            any(trace.is_inference) and not torch.is_inference_mode_enabled()
        )
        self.lower(exact(context.options))
        self._calls, self._next_check, self._slower = 0, 1, 0
        self._checked_sizes: set[Any] = set()

    def lower(self, options: Options, watcher: LayerWatcher | None = None) -> None:
        self.lowered = lower(self.trace, options, self._context.shared, watcher)
        self.options = options

    @property
    def is_lossy(self) -> bool:
        return self.options != exact(self.options)

    def python_is_unchanged(self) -> bool:
        trace = self.trace
        if not trace.guards.hold():
            return False
        if trace.stores and any(type(store.value) is not Tensor for store in trace.stores):
            return False
        if trace.depends_on_requires_grad:
            return [weight.requires_grad for weight in trace.weights] == self._flags
        return True

    def run(self, leaves: list[Any], seconds: Any = None) -> list[Any] | None:
        if self.enters_inference_mode:
            with torch.inference_mode():
                return self.lowered.program.run(leaves, seconds)
        if not torch.is_grad_enabled():
            return self.lowered.program.run(leaves, seconds)
        with torch.no_grad():
            results = self.lowered.program.run(leaves, seconds)
        if results is not None and self._gradients:
            self._gradients.attach(leaves, results)
        return results

    def is_due(self, leaves: list[Any]) -> bool:
        """Whether to check this call. One that has new sizes goes first."""
        self._calls += 1
        if self._calls < self._next_check:
            return False
        return self._calls >= 2 * self._next_check or _sizes(leaves) not in self._checked_sizes

    def check(self, recording: Recording, results: list[Any], output: Any) -> None:
        """Raises unless `results` stand for the Python's `output` and for what it has stored."""
        trace, arguments, counts = self.trace, recording.arguments, self._context.counts
        copied = recording.copy_arguments(arguments.leaves)
        values = trace.template.build(Flat(copied).objects, results)
        got = [values[trace.returned], copied, *(values[store.place] for store in trace.stores)]
        expected = [output, arguments.objects[0], *(store.value for store in trace.stores)]
        pairs = paired_leaves(got, expected)
        if not self.is_lossy:
            counts.error = max(
                counts.error, rounding_error(trace, arguments.leaves, results, pairs)
            )
        else:
            add_score(self._context, recording.module, copied, got[0], output)
        self._checked_sizes.add(_sizes(arguments.leaves))
        self._next_check = max(1, self._calls * _CHECK_SPACING)

    def is_too_slow(self, graph_seconds: float, python_seconds: float) -> bool:
        """While it seems to be, each call is checked."""
        self._slower = self._slower + 1 if graph_seconds > python_seconds else 0
        if self._slower:
            self._next_check = 0
        return self._slower >= _SLOWER_IN_A_ROW


def _sizes(leaves: list[Any]) -> Any:
    return tuple(leaf.shape for leaf in leaves if isinstance(leaf, Tensor))
