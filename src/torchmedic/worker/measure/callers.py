"""The threads of a threaded server, which call one model."""

import functools
import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from torchmedic.worker.call import Call
from torchmedic.workloads.workload import Workload

T = TypeVar("T")


class Callers:
    """`threads` threads take the calls in turn, and at most `at_once` of them run at a time.

    They live as long as the worker, since each has its own heap arena, kernels and OpenMP pool.
    """

    def __init__(self, threads: int, at_once: int) -> None:
        self._slots = threading.Semaphore(at_once)
        # A single pool would give each call to whichever thread happens to be idle.
        self._idle: queue.SimpleQueue[ThreadPoolExecutor] = queue.SimpleQueue()
        for _ in range(threads):
            self._idle.put(ThreadPoolExecutor(1))

    def map(self, serve: Callable[[Call], T], calls: Iterable[Call]) -> list[T]:
        """What `serve` gives for each call, in order."""
        started = [self._start(serve, call) for call in calls]
        return [future.result() for future in started]

    def _start(self, serve: Callable[[Call], T], call: Call) -> Future[T]:
        self._slots.acquire()
        thread = self._idle.get()

        def run() -> T:
            try:
                return serve(call)
            finally:
                self._idle.put(thread)
                self._slots.release()

        return thread.submit(run)


_started = functools.cache(Callers)


def callers_of(workload: Workload) -> Callers:
    return _started(workload.callers, workload.at_once)
