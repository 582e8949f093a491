"""Starts workers: afresh, or quickly as forks of a process that has imported torch."""

import os
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from torchmedic.catalog.knobs import environment
from torchmedic.catalog.knobs.graph import DEFAULTS
from torchmedic.core.bootstrap import RUN_VARIABLES
from torchmedic.core.errors import Unavailable
from torchmedic.core.machine import require_posix
from torchmedic.engine.processes.process import Failure, Process
from torchmedic.records.protocol.processes import Fork, Preload, Reap
from torchmedic.records.run import Knobs

_BOOT = Path(__file__).parents[2] / "worker" / "boot.py"
# An idle fork server holds torch's few hundred MiB.
_IDLE_SERVERS = 8
_REAP_TIMEOUT = 10

_Key = tuple[str, tuple[tuple[str, str], ...]]


class Launcher:
    """Use it from one thread that outlives it: a worker dies with the thread that started it."""

    def __init__(self, kill_memory: int | None = None) -> None:
        self.kill_memory = kill_memory
        # The interpreter of the workers, unless a knob names another.
        self.python = sys.executable
        self.base_environment = dict(os.environ)
        self.on_wait: Callable[[], None] = lambda: None
        self._processes: list[Process] = []
        self._servers: dict[_Key, Process] = {}
        self._modules: list[str] = []
        # How many imports each server was asked for and has not yet answered.
        self._importing: Counter[Process] = Counter()
        self._forks: dict[Process, Process] = {}

    def preload(self, modules: list[str]) -> None:
        """Have fork servers import these beside torch, once for all their forks."""
        if modules:
            self._modules = modules
            for server in self._servers.values():
                self._import(server)

    def prepare(self, variants: Sequence[Knobs]) -> None:
        """Start the fork servers that these will need, so that their imports overlap."""
        busy = {server for fork, server in self._forks.items() if fork.alive}
        for key in list(self._servers)[:-_IDLE_SERVERS]:
            if self._servers[key] not in busy:
                self._servers.pop(key).close()
        for knobs in variants:
            try:
                self._server(self._key(knobs))
            except Failure:
                continue  # `start` raises it again, for the trial that it belongs to.

    def settle(self, timeout: float) -> None:
        """Wait for every import, none of which may run beside a timed block."""
        for server in list(self._importing):
            with suppress(Failure):
                self._await(server, timeout)

    def _await(self, server: Process, timeout: float) -> None:
        for _ in range(self._importing.pop(server, 0)):
            server.receive(timeout)

    def start(self, knobs: Knobs, fresh: bool, timeout: float) -> Process:
        """Forks share an address layout and mapped pages, so reported figures need `fresh`."""
        key = self._key(knobs, fresh)
        if fresh or sys.platform != "linux":
            return self._new(partial(self._spawn, key))
        return self._new(partial(self._fork, key, timeout))

    def _fork(self, key: _Key, timeout: float, process: Process) -> None:
        descriptors = [process.their_end.fileno(), process.log.fileno()]

        def ask() -> tuple[Process, int]:
            server = self._server(key)
            self._await(server, timeout)
            return server, server.send(Fork(), descriptors).result(timeout)

        try:
            server, pid = ask()
        except Failure as failure:
            if failure.code != "killed":
                raise
            server, pid = ask()

        def reap() -> int:
            try:
                exit_code = server.send(Reap(pid))
                self._await(server, timeout)
                return exit_code.result(_REAP_TIMEOUT)
            except Failure:
                return -signal.SIGKILL  # A fork is killed when its server dies.

        process.attach(pid, reap)
        self._forks[process] = server

    def close(self) -> None:
        # Servers go first: an interrupt may have left one in the middle of an answer.
        self.on_wait = lambda: None
        for process in [*self._servers.values(), *self._processes]:
            process.close()

    def _key(self, knobs: Knobs, fresh: bool = False) -> _Key:
        try:
            added = environment(knobs, self.base_environment)
        except Unavailable as error:
            raise Failure("skipped", error.message, {"hint": error.hint}) from None
        # These change how the heap grows, which only a fresh worker measures.
        if fresh and DEFAULTS.items() <= knobs.items():
            added |= {k: v for k, v in RUN_VARIABLES.items() if k not in self.base_environment}
        return str(knobs.get("python", self.python)), tuple(sorted(added.items()))

    def _server(self, key: _Key) -> Process:
        server = self._servers.pop(key, None)
        if server is None or not server.alive:
            server = self._new(partial(self._spawn, key), restartable=False)
            self._import(server)
        self._servers[key] = server
        return server

    def _import(self, server: Process) -> None:
        server.send(Preload(self._modules))
        self._importing[server] += 1

    def _new(self, launch: Callable[[Process], None], restartable: bool = True) -> Process:
        require_posix("measuring a model")
        process = Process(launch, self.kill_memory, self._watch, restartable)
        process.start()
        self._processes = [other for other in self._processes if other.alive] + [process]
        return process

    def _spawn(self, key: _Key, process: Process) -> None:
        python, added = key
        descriptor = process.their_end.fileno()
        try:
            child = subprocess.Popen(
                [python, "-P", str(_BOOT), str(descriptor), str(os.getpid())],
                env=self.base_environment | dict(added),
                stdin=subprocess.DEVNULL,
                stdout=process.log,
                stderr=process.log,
                pass_fds=[descriptor],
                start_new_session=True,
            )
        except OSError as error:
            raise Failure("failed", f"cannot start {python}: {error.strerror}") from None
        process.attach(child.pid, child.wait)

    def _watch(self) -> None:
        for process in self._processes:
            process.enforce_memory()
        self.on_wait()
