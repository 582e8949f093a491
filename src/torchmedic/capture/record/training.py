"""Times a program's backward passes and optimizer steps. A backward pass shows that it trains."""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from time import monotonic
from typing import Any

from torch.autograd import Variable
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torchmedic.calls.trees import tensors
from torchmedic.capture.record.log import CallLog
from torchmedic.capture.record.profiler import Profiler
from torchmedic.records.recording import BACKWARD, OPTIMIZER_STEP, RecordedCall
from torchmedic.runtime.identity import Identity


class _Thread(threading.local):
    # The backward pass that this thread runs, if it has reached a model.
    backward: "weakref.ref[_BackwardPass] | None" = None
    step_began = 0.0


class _BackwardPass:
    """A model's part of it lasts from when it reaches that model until it reaches another."""

    def __init__(self, note: Callable[[str, str, str, float], None], model: Identity) -> None:
        self._note, self._model, self._start = note, model, monotonic()

    def reach(self, model: Identity) -> None:
        if model != self._model:
            self.end()
            self._model, self._start = model, monotonic()

    def end(self) -> None:
        self._note(*self._model, BACKWARD, self._start)


class TrainingWatcher:
    def __init__(self, log: CallLog, profiler: Profiler) -> None:
        self._log, self._profiler = log, profiler
        self._thread = _Thread()

    def start(self) -> None:
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)

    def follow(self, model: Identity, output: Any) -> None:
        """Notice a backward pass that goes through this output of the model."""
        for tensor in tensors(output):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(functools.partial(self._reach, model))

    def _reach(self, model: Identity, gradients: object) -> None:
        if running := self._thread.backward and self._thread.backward():
            running.reach(model)
            return
        # Only autograd keeps it, and drops it when the pass ends, even by an exception.
        backward = _BackwardPass(self._note, model)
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

    def _note(self, class_name: str, structure: str, method: str, start: float) -> None:
        where = os.getpid(), threading.get_native_id()
        self._log.add(
            RecordedCall(class_name, structure, method, *where, start, monotonic() - start)
        )
