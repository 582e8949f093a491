"""Times a program's backward passes and optimizer steps, and counts the graphs that it keeps."""

import functools
import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

from torch.autograd import Variable
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torchmedic.calls.trees import tensors
from torchmedic.capture.record.holders import largest_holder
from torchmedic.capture.record.log import CallLog
from torchmedic.capture.record.profiler import Profiler
from torchmedic.records.recording import BACKWARD, OPTIMIZER_STEP, Holder, RecordedCall
from torchmedic.runtime.identity import Identity

# Their holder is looked for when the graphs number a multiple of this, a few times for each caller.
_SEARCH_EVERY, _SEARCHES_A_CALLER, _MOST_SEARCHES = 8, 3, 30


class _Thread(threading.local):
    # The backward pass that this thread runs, if it has reached a model.
    backward: "weakref.ref[_BackwardPass] | None" = None
    step_began = 0.0


class _Graph:
    """Lives as long as autograd keeps the graph of one call."""

    def __init__(self, model: Identity, start: float) -> None:
        self.model, self.start = model, start


class _BackwardPass:
    """A model's part of it lasts from when it reaches that model until it reaches another."""

    def __init__(self, note: Callable[..., None], graph: _Graph) -> None:
        self._note, self._model, self._start = note, graph.model, monotonic()
        self._oldest = graph.start

    def reach(self, graph: _Graph) -> None:
        self._oldest = min(self._oldest, graph.start)
        if graph.model != self._model:
            self.end()
            self._model, self._start = graph.model, monotonic()

    def end(self) -> None:
        self._note(*self._model, BACKWARD, self._start, self._oldest)


class TrainingWatcher:
    def __init__(self, log: CallLog, profiler: Profiler) -> None:
        self._log, self._profiler = log, profiler
        self._thread = _Thread()
        self.graphs: weakref.WeakSet[_Graph] = weakref.WeakSet()
        self._searches: Counter[str] = Counter()

    def start(self) -> None:
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)

    def follow(self, model: Identity, start: float, output: Any) -> None:
        """Notice a backward pass that goes through this output of the model."""
        graph = _Graph(model, start)
        self.graphs.add(graph)
        for tensor in tensors(output):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(functools.partial(self._reach, graph))
        if len(self.graphs) % _SEARCH_EVERY == 0 and self._searches.total() < _MOST_SEARCHES:
            self._find_holder(self._profiler.stacks.name(sys._getframe()))

    def _find_holder(self, stack: str) -> None:
        if self._searches[stack] < _SEARCHES_A_CALLER:
            self._searches[stack] += 1
            with suppress(Exception):
                if found := largest_holder():
                    self._profiler.log(Holder(stack, *found))

    def _reach(self, graph: _Graph, gradients: object) -> None:
        if running := self._thread.backward and self._thread.backward():
            running.reach(graph)
            return
        # Only autograd keeps it, and drops it when the pass ends, even by an exception.
        backward = _BackwardPass(self._note, graph)
        Variable._execution_engine.queue_callback(backward.end)
        self._thread.backward = weakref.ref(backward)
        if (thread := threading.get_ident()) not in self._profiler.in_model:
            self._profiler.in_model.add(thread)
            weakref.finalize(backward, self._profiler.in_model.discard, thread)

    def _before_step(self, optimizer: object, args: object, kwargs: object) -> None:
        self._thread.step_began = monotonic()

    def _after_step(self, optimizer: object, args: object, kwargs: object) -> None:
        name, which = type(optimizer).__name__, str(id(optimizer))
        self._note(name, which, OPTIMIZER_STEP, self._thread.step_began)

    def _note(self, name: str, structure: str, method: str, start: float, since: float = 0) -> None:
        where, seconds = (os.getpid(), threading.get_native_id()), monotonic() - start
        self._log.add(RecordedCall(name, structure, method, *where, start, seconds, since=since))
