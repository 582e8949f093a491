"""oneDNN's verbose log, which it prints from C to standard output."""

import ctypes
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch

from torchmedic.worker.profile.native_output import output_to

_libc = ctypes.CDLL(None)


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
