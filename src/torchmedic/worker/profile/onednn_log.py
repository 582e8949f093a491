"""oneDNN's verbose log, which it prints from C to standard output, and the kernels that ran."""

import ctypes
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch

from torchmedic.worker.profile.native_output import output_to

_libc = ctypes.CDLL(None)


_MOST_KERNELS = 3


class Event(NamedTuple):
    # `exec`, `create:cache_miss` or `create:cache_hit`.
    action: str
    primitive: str
    kernel: str
    seconds: float


def parse(text: str) -> list[Event]:
    """The fields before the engine's name differ between oneDNN's versions."""
    events = []
    for line in text.splitlines():
        fields = line.split(",")
        if fields[0] != "onednn_verbose" or "cpu" not in fields[2:-3]:
            continue
        at = fields.index("cpu")
        if fields[at - 1].startswith(("exec", "create")):
            try:
                seconds = float(fields[-1]) / 1000
            except ValueError:  # The model printed into the middle of the line.
                continue
            events.append(Event(fields[at - 1], fields[at + 1], fields[at + 2], seconds))
    return events


@contextmanager
def listening() -> Iterator[Callable[[], list[Event]]]:
    """Gives a function that returns the events since it was last called."""
    with ExitStack() as stack:
        log, position = stack.enter_context(tempfile.TemporaryFile()), 0

        def read() -> list[Event]:
            nonlocal position
            _libc.fflush(None)
            data = os.pread(log.fileno(), os.fstat(log.fileno()).st_size - position, position)
            position += len(data)
            return parse(data.decode(errors="replace"))

        stack.enter_context(output_to(log))
        if torch.backends.mkldnn.is_available():
            onednn = torch.backends.mkldnn
            stack.enter_context(onednn.verbose(onednn.VERBOSE_ON_CREATION))
        yield read


@contextmanager
def watch_kernels(wanted: bool = True) -> Iterator[list[str]]:
    """On exit, the list holds oneDNN's kernels or, if none ran, the operators that took longest."""
    names: list[str] = []
    if not wanted:
        yield names
        return
    with listening() as logged, torch.autograd.profiler.profile() as profile:
        yield names
        runs = [event for event in logged() if event.action == "exec"]
    found = [f"oneDNN {run.primitive} {run.kernel}" for run in runs if run.primitive != "reorder"]
    events = [event for event in profile.function_events if "::" in event.name]
    # A fused path is the outermost operator; a conv's backend is the innermost that does the work.
    fused = [event.name for event in events if event.name.endswith(("_layer_fwd", "_attention"))]
    longest = sorted(events, key=lambda event: -event.self_cpu_time_total)[:1]
    kernels = fused[:1] or found or [event.name for event in longest]
    names += list(dict.fromkeys(kernels))[:_MOST_KERNELS]
