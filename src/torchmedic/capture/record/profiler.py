"""Samples the stack, to tell which of the user's functions take the time outside the models."""

import atexit
import os
import signal
import sys
from _thread import get_ident, start_new_thread
from pathlib import Path
from time import monotonic, process_time, sleep
from types import FrameType

from torchmedic.capture.record.log import append
from torchmedic.capture.record.sources import IMPORT_SYSTEM, is_users
from torchmedic.records.recording import TIMES_LOG, TimeSpent

_TICK = 0.01
# A process that is killed loses the samples since its last write. Writes get rarer as it ages,
# which keeps the log of a server small.
_WRITE_EVERY, _WRITE_SHARE_OF_AGE = 0.25, 0.01
# A thread whose innermost frame is in one of these waits for another thread, process or client.
_WAITING = (
    "/threading.py",
    "/queue.py",
    "/selectors.py",
    "/socket.py",
    "/subprocess.py",
    "/asyncio/runners.py",
    "/concurrent/futures/thread.py",
    "/multiprocessing/connection.py",
    "/multiprocessing/popen_fork.py",
    "/multiprocessing/synchronize.py",
)
_IMPORTS, _LIBRARIES = "imports", "library code"


class Profiler:
    def __init__(self, folder: Path) -> None:
        self._log = folder / TIMES_LOG
        # The threads that are in a model or in the recorder. Their time is known exactly.
        self.in_model: set[int] = set()
        self._places: dict[str, list[float]] = {}
        self._written = monotonic()
        # For each thread, when it was first seen at the instruction that it is at.
        self._moved: dict[int, tuple[float, tuple[int, int]]] = {}

    def start(self) -> None:
        self._start_thread()
        os.register_at_fork(after_in_child=self._start_thread)
        atexit.register(self._finish)

    def _start_thread(self) -> None:
        self.in_model.clear()
        self._places, self._written = {}, monotonic()
        # Unlike a `threading.Thread`, this is not among the threads that a program may join.
        start_new_thread(self._sample, ())

    def write(self) -> None:
        places, self._places = self._places, {}
        start, self._written = self._written, monotonic()
        if places:
            append(self._log, TimeSpent(start, dict(places)))

    def _finish(self) -> None:
        self.write()
        append(self._log, TimeSpent(monotonic(), {}))  # What follows is Python's exit.

    def _sample(self) -> None:
        # A program that blocks a signal to wait for it must not be ended through this thread.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        born = then = monotonic()
        cpu_then = process_time()
        while True:
            sleep(_TICK)
            now, cpu_now = monotonic(), process_time()
            if not self.in_model:
                self._add(now - then, min(now - then, cpu_now - cpu_then))
            if now - self._written > max(_WRITE_EVERY, _WRITE_SHARE_OF_AGE * (now - born)):
                self.write()
            then, cpu_then = now, cpu_now

    def _add(self, seconds: float, cpu_seconds: float) -> None:
        working = self._working()
        for frame in working:
            place = _place(frame)
            spent = self._places.setdefault(place, [0.0, 0.0])
            # A library's own process may be waiting in a way that we do not know.
            spent[0] += (cpu_seconds if place == _LIBRARIES else seconds) / len(working)
            spent[1] += cpu_seconds / len(working)

    def _working(self) -> list[FrameType]:
        """The threads that have moved last. One that sleeps in the background gets no share."""
        frames, now, seen = sys._current_frames(), monotonic(), {}
        del frames[get_ident()]
        for thread, frame in frames.items():
            position = id(frame.f_code), frame.f_lasti
            before = self._moved.get(thread)
            seen[thread] = before if before and before[1] == position else (now, position)
        self._moved = seen
        latest = max((when for when, _ in seen.values()), default=None)
        moved = [frames[thread] for thread, (when, _) in seen.items() if when == latest]
        return [frame for frame in moved if not frame.f_code.co_filename.endswith(_WAITING)]


def _place(frame: FrameType | None) -> str:
    """The innermost of the user's functions, or the line if it is in none."""
    while frame:
        code = frame.f_code
        if code.co_filename.startswith(IMPORT_SYSTEM):
            return _IMPORTS
        # A comprehension or a lambda belongs to what holds it.
        is_named = code.co_name == "<module>" or not code.co_name.startswith("<")
        if is_named and is_users(code.co_filename):
            file = Path(code.co_filename).name
            if code.co_name == "<module>":
                return f"{file}, line {frame.f_lineno}"
            return f"{code.co_qualname}() in {file}"
        frame = frame.f_back
    return _LIBRARIES
