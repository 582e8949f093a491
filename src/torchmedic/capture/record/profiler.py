"""Samples the stack, to tell which of the user's lines take the time outside the models."""

import atexit
import os
import signal
import sys
from _thread import get_ident, start_new_thread
from collections import deque
from pathlib import Path
from time import monotonic, process_time, sleep
from traceback import walk_stack
from types import CodeType, FrameType

from torchmedic.capture.record.log import append
from torchmedic.capture.record.stacks import Stacks
from torchmedic.records.recording import DEBUGGING, TIMES_LOG, TimeSpent

_TICK = 0.01
# A sample needs the GIL. At Python's usual interval, short stretches of Python would all be seen
# at the next operator, which releases it. It is changed only while no other thread could notice.
_USUAL_SWITCH, _QUICK_SWITCH = 0.005, 0.0001
# How many of the latest samples keep their time of day.
_RECENT = 12_000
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


class Profiler:
    def __init__(self, folder: Path) -> None:
        self._log = folder / TIMES_LOG
        self.stacks = Stacks(folder)
        # The code of tracing hooks, whose time is counted also within a model.
        self.debugging: set[CodeType] = set()
        self._recent: deque[tuple[float, str, float]] = deque(maxlen=_RECENT)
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

    def log(self, event: object) -> None:
        append(self._log, event)

    def between(self, start: float, end: float) -> dict[str, float]:
        """The seconds of each stack in that time."""
        places: dict[str, float] = {}
        for when, stack, seconds in list(self._recent):
            if start < when < end:
                places[stack] = places.get(stack, 0.0) + seconds
        return places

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
            _set_switch_interval()
            sleep(_TICK)
            now, cpu_now = monotonic(), process_time()
            if self.debugging or not self.in_model:
                self._add(now - then, min(now - then, cpu_now - cpu_then))
            if now - self._written > max(_WRITE_EVERY, _WRITE_SHARE_OF_AGE * (now - born)):
                self.write()
            then, cpu_then = now, cpu_now

    def _add(self, seconds: float, cpu_seconds: float) -> None:
        working = self._working()
        for frame in working:
            if self.debugging and any(f.f_code in self.debugging for f, _ in walk_stack(frame)):
                stack = DEBUGGING
            elif self.in_model:
                continue
            else:
                stack = self.stacks.name(frame)
            spent = self._places.setdefault(stack, [0.0, 0.0])
            spent[0] += seconds / len(working)
            spent[1] += cpu_seconds / len(working)
            self._recent.append((monotonic(), stack, seconds / len(working)))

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
        working = [frame for frame in moved if not frame.f_code.co_filename.endswith(_WAITING)]
        return working or [frame for frame in frames.values() if _waits_for_data(frame)]


def _waits_for_data(innermost: FrameType) -> bool:
    """A loader's worker is forked inside the loader, and so has its frames further out."""
    for frame, _ in walk_stack(innermost):
        if "/torch/utils/data/" in frame.f_code.co_filename:
            return frame.f_code.co_filename.endswith("dataloader.py")
    return False


def _set_switch_interval() -> None:
    if round(sys.getswitchinterval(), 5) in (_USUAL_SWITCH, _QUICK_SWITCH):
        alone = len(sys._current_frames()) <= 2  # The program's thread, and this one.
        sys.setswitchinterval(_QUICK_SWITCH if alone else _USUAL_SWITCH)
