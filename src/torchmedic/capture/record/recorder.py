"""Stands around each outermost call of a model, times it, and saves some of the calls whole.

Whatever goes wrong in here is noted as the call's problem, and never reaches the program.
"""

import os
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any

import torch

from torchmedic.capture.record import effects, models
from torchmedic.capture.record.arguments import has_callbacks, measure
from torchmedic.capture.record.circumstances import Circumstances
from torchmedic.capture.record.log import CallLog, append, resident_bytes
from torchmedic.capture.record.pickling import describe_error
from torchmedic.capture.record.profiler import Profiler
from torchmedic.capture.record.repeats import Repeats
from torchmedic.capture.record.saving import Arguments, Saver, Slot
from torchmedic.capture.record.snapshots import weights_state
from torchmedic.capture.record.training import TrainingWatcher
from torchmedic.records.recording import OUTSIDE_LOG, Outside, RecordedCall, Sample
from torchmedic.runtime import interception
from torchmedic.runtime.identity import Identity
from torchmedic.runtime.interception import Call

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


class _Thread(threading.local):
    # The names of the calls on trial that this thread is in.
    trials: tuple[str, ...] = ()
    # So far: the model calls that it has made, and the seconds that recording them took.
    calls = 0
    overhead = 0.0


@dataclass
class _Notes:
    """What is known of a call in progress."""

    start: float = field(default_factory=monotonic)
    seconds: float = 0.0
    shapes: list[str] = field(default_factory=list)
    elements: int = 0
    grad: bool = False
    weights: str = ""
    trial: str = ""
    slot: Slot | None = None
    arguments: Arguments | None = None
    sample: Sample | None = None
    problem: str | None = None


class Recorder:
    def __init__(self, folder: Path, profiler: Profiler, entries: models.Entries | None) -> None:
        self._profiler, self._with_samples = profiler, entries is None
        self._log, self._saver = CallLog(folder), Saver(folder)
        self._identities, self._methods = models.Identities(), models.Methods(entries)
        self._training = TrainingWatcher(self._log, profiler)
        self._outside_log = folder / OUTSIDE_LOG
        self._circumstances = Circumstances(profiler)
        self._repeats = Repeats(self._log)
        self._thread = _Thread()
        self._has_called = False
        self._sets_threads = any(name in os.environ for name in _THREAD_VARIABLES)

    def start(self) -> None:
        self._training.start()
        self._circumstances.start()
        interception.watch(self._handle, on_new_module=self._circumstances.note_birth)

    def _handle(self, call: Call) -> Any:
        if models.is_being_traced(call):
            return call.run()
        verdict = self._methods.verdict(call)
        if verdict == "untried":
            return self._try(call)
        identity = None
        is_lazy = False
        if verdict == "entry":
            with suppress(Exception):
                identity = self._identities.of(call.module)
                is_lazy = identity is None and models.is_model(call.module)
        if identity is None or self._methods.is_closed(call, identity):
            # A model with lazy layers gets its shapes in this call, and is recorded from the next.
            return call.run() if is_lazy else call.run_watched()
        self._profiler.in_model.add(threading.get_ident())
        try:
            if self._repeats.covers(call):
                return self._repeats.run(call)
            return self._record(call, identity, _Notes())
        finally:
            self._profiler.in_model.discard(threading.get_ident())

    @contextmanager
    def _bookkeeping(self, notes: _Notes, what: str) -> Iterator[None]:
        try:
            with effects.unwatched():
                yield
        except Exception as error:
            notes.problem = f"{what} cannot be saved ({describe_error(error)})"

    def _record(self, call: Call, identity: Identity, notes: _Notes) -> Any:
        with self._bookkeeping(notes, "it"):
            if not self._has_called:
                self._has_called = True
                self._profiler.write()  # Start-up ends here.
            notes.shapes, notes.elements = measure(call.args, call.kwargs)
            if self._with_samples and not models.is_compiled(call.module):
                notes.slot = self._saver.slot(call, identity, notes.elements)
        if notes.slot:
            with self._bookkeeping(notes, "its arguments"):
                notes.arguments = self._saver.copy_arguments(call, notes.slot)
        is_replayed = self._with_samples and not models.is_compiled(call.module)
        generates = models.is_library_generate(call)
        is_first = self._methods.is_first(call, identity) and not generates
        with effects.watching(is_replayed and (is_first or effects.IS_UNCONFINED)) as found:
            began = monotonic()
            output = call.run()
            notes.seconds = monotonic() - began
        if found.line or (found.read_a_file and call.method != "forward" and not generates):
            notes.arguments = None
        with effects.unwatched():
            # A callback may be what reached outside, and no callback is replayed.
            if found.line and is_replayed and not has_callbacks(call.args, call.kwargs):
                self._close(call, identity, found.line)
            if call.computed:
                self._finish(call, identity, notes, output)
        return output

    def _close(self, call: Call, identity: Identity, line: str) -> None:
        self._methods.close(call, identity)
        append(self._outside_log, Outside(*identity, call.method, models.skips_hooks(call), line))

    def _try(self, call: Call) -> Any:
        """The first call of a method. The calls within it are recorded too, in case it fails."""
        thread, notes = self._thread, _Notes(trial=uuid.uuid4().hex)
        with self._bookkeeping(notes, "its arguments"):
            weights = weights_state(call.module)
            notes.shapes, notes.elements = measure(call.args, call.kwargs)
            notes.arguments = self._saver.copy_arguments(call)
        if notes.problem:
            self._methods.settle(call, "passage")
            return call.run_watched()
        calls, overhead = thread.calls, thread.overhead
        thread.trials, began = (*thread.trials, notes.trial), monotonic()
        try:
            with effects.watching(closely=True) as found:
                output = call.run_watched()
        finally:
            thread.trials = thread.trials[:-1]
        notes.seconds = monotonic() - began - (thread.overhead - overhead)
        if thread.calls == calls:
            self._methods.ran_no_model(call)
            return output
        identity = None
        with self._bookkeeping(notes, "it"):
            trains = weights_state(call.module) != weights
            trains |= call.module.training and models.has_graph(output)
            harmless = not (found.line or found.read_a_file or trains)
            if found.line and (own := self._identities.of(call.module)):
                self._close(call, own, found.line)
            if harmless and models.is_worth_comparing(call, output):
                identity = self._identities.of(call.module)
            if identity:
                notes.slot = self._saver.slot(call, identity, notes.elements)
        if identity is None or notes.problem:
            self._methods.settle(call, "passage")
        else:
            self._methods.settle(call, "entry")
            thread.overhead = overhead  # This call's overhead includes that of those within.
            with effects.unwatched():
                self._finish(call, identity, notes, output)
        return output

    def _finish(self, call: Call, identity: Identity, notes: _Notes, output: Any) -> None:
        with self._bookkeeping(notes, "its output"):
            notes.weights = self._circumstances.fresh_weights(call.module, identity)
            notes.grad = models.has_graph(output)
            if notes.grad:
                self._training.follow(identity, notes.start, output)
            if notes.slot and notes.arguments:
                notes.sample = self._saver.write(notes.slot, notes.arguments, output)
        stack, memory = self._profiler.stacks.name(sys._getframe()), resident_bytes()
        overhead = monotonic() - notes.start - notes.seconds
        event = RecordedCall(
            *identity,
            method=call.method,
            process=os.getpid(),
            thread=threading.get_native_id(),
            start=notes.start,
            seconds=notes.seconds,
            overhead=overhead,
            shapes=notes.shapes,
            elements=notes.elements,
            training=call.module.training,
            grad=notes.grad,
            autocast=torch.is_autocast_enabled("cpu"),
            compiled=models.is_compiled(call.module),
            threads=torch.get_num_threads(),
            sets_threads=self._sets_threads or self._circumstances.sets_threads,
            live_threads=threading.active_count(),
            stack=stack,
            weights=notes.weights,
            tools=self._circumstances.tools(),
            graphs=len(self._training.graphs),
            memory=memory,
            trial=notes.trial,
            within=list(self._thread.trials),
            sample=notes.sample,
            problem=notes.problem,
            skips_hooks=models.skips_hooks(call),
        )
        self._log.add(event)
        if self._with_samples:
            self._repeats.begin(call, event)
        self._saver.costs[identity] += notes.seconds
        self._thread.calls += 1
        self._thread.overhead += overhead
