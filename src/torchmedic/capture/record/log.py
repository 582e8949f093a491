"""The logs of a recording, to which all of the program's processes and threads append."""

import atexit
import mmap
import os
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torchmedic.core.units import MIB
from torchmedic.records.channel import encode
from torchmedic.records.recording import CALLS_LOG, RecordedCall

# About 100,000 calls. From there on, calls are added up and written once in `_SUM_SECONDS`.
_MOST_BYTES = 48 * MIB
_SUM_SECONDS = 1.0


def append(path: Path, event: object) -> int:
    """Gives the log's size. A full disk or a folder that is gone must not stop the program.

    Nothing is buffered or kept open: a process may be killed, or close every descriptor.
    """
    with suppress(OSError):
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(descriptor, encode(event) + b"\n")
            return os.lseek(descriptor, 0, os.SEEK_CUR)
        finally:
            os.close(descriptor)
    return 0


def resident_bytes() -> int:
    """0 on a system without /proc."""
    with suppress(OSError), open("/proc/self/statm", "rb", buffering=0) as sizes:  # noqa: PTH123
        return int(sizes.read(128).split()[1]) * mmap.PAGESIZE
    return 0


class CallLog:
    def __init__(self, folder: Path) -> None:
        self.path = folder / CALLS_LOG
        self._full = False
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self._write_sums)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._sums: dict[tuple[object, ...], RecordedCall] = {}

    def add(self, call: RecordedCall) -> None:
        if not self._full or call.sample or call.trial:
            self._full = append(self.path, call) > _MOST_BYTES
            return
        key = call.structure, call.method, call.thread, call.training, *call.within
        with self._lock:
            first = self._sums.get(key)
            self._sums[key] = call if first is None else _sum(first, call)
            if first and call.start - first.start > _SUM_SECONDS:
                self._write_sums()

    def _write_sums(self) -> None:
        with self._lock:
            for call in self._sums.values():
                append(self.path, replace(call, shapes=[]))
            self._sums.clear()


def _sum(first: RecordedCall, call: RecordedCall) -> RecordedCall:
    seconds, overhead = first.seconds + call.seconds, first.overhead + call.overhead
    return replace(first, seconds=seconds, overhead=overhead, count=first.count + 1)
