"""Only counts and times the calls that are like the last one, where recording each would show.

A fully recorded call stands for those that follow it with the same shapes, for a short while.
"""

import atexit
import os
import threading
from dataclasses import replace
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from torchmedic.capture.record import effects
from torchmedic.capture.record.log import CallLog
from torchmedic.records.recording import RecordedCall
from torchmedic.runtime.interception import Call

# That while, as a multiple of what recording the call took. A killed program loses its count.
_WHILE, _MOST_SECONDS = 50, 0.05
# Until then every call is offered to the sample.
_FIRST_CALLS = 100


def _kind(call: Call) -> tuple[object, ...] | None:
    values = [*call.args, *call.kwargs.values()]
    if any(type(value) is not Tensor or value.is_nested for value in values):
        return None
    where = id(call.module), call.method, call.module.training, threading.get_ident()
    return *where, torch.is_grad_enabled(), *(value.shape for value in values)


class Repeats:
    def __init__(self, log: CallLog) -> None:
        self._log, self._process = log, os.getpid()
        self._kind: tuple[object, ...] | None = None
        self._like: RecordedCall | None = None
        self._recorded = self._count = 0
        self._until = self._start = self._seconds = 0.0
        atexit.register(self.end)

    def begin(self, call: Call, event: RecordedCall) -> None:
        """Not in a forked child, which may exit without writing, nor among several threads."""
        self._recorded += 1
        is_plain = not (event.grad or event.weights or event.trial or event.within)
        is_alone = event.process == self._process and event.live_threads == 1
        if is_plain and is_alone and self._recorded > _FIRST_CALLS:
            self._kind, self._like = _kind(call), event
            self._until = monotonic() + min(_WHILE * event.overhead, _MOST_SECONDS)

    def covers(self, call: Call) -> bool:
        """If not, the calls so far are written."""
        is_open = self._kind and monotonic() < self._until and os.getpid() == self._process
        if is_open and _kind(call) == self._kind:
            return True
        self.end()
        return False

    def run(self, call: Call) -> Any:
        start = monotonic()
        output = call.run()
        self._start = self._start if self._count else start
        self._count, self._seconds = self._count + 1, self._seconds + monotonic() - start
        return output

    def end(self) -> None:
        like, count, seconds = self._like, self._count, self._seconds
        self._kind, self._like, self._count, self._seconds = None, None, 0, 0.0
        if like and count and os.getpid() == self._process:
            like = replace(like, start=self._start, seconds=seconds, count=count)
            with effects.unwatched():
                self._log.add(replace(like, overhead=0.0, sample=None))
