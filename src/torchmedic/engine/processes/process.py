"""The parent's handle on one worker process."""

import logging
import os
import re
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

from torchmedic.core.errors import TorchmedicError
from torchmedic.core.units import format_size, format_time
from torchmedic.records.channel import Channel
from torchmedic.records.protocol import Reply, Request
from torchmedic.records.run import ReasonCode, Status

logger = logging.getLogger(__name__)

_POLL = 0.05
# No fault of a kernel raises these: they come from a person, a supervisor or the kernel's
# out-of-memory killer.
_OUTSIDE_SIGNALS = ("SIGKILL", "SIGTERM", "SIGHUP", "SIGINT")
_USUAL_CODES: dict[Status, ReasonCode] = {
    "skipped": "unavailable",
    "crashed": "crashed",
    "timeout": "timeout",
}


class Failure(Exception):
    """A trial ended without a result. `details` includes the worker's last notes."""

    def __init__(
        self,
        status: Status,
        reason: str,
        details: dict[str, Any] | None = None,
        code: ReasonCode | None = None,
    ) -> None:
        super().__init__(reason)
        self.status, self.reason, self.details = status, reason, details or {}
        self.code = code or _USUAL_CODES.get(status, "error")

    def as_error(self, opening: str = "", hint: str | None = None) -> TorchmedicError:
        """For a command that cannot go on. What the worker has explained needs no `opening`."""
        message = self.reason if self.details.get("explained") else opening + self.reason
        return TorchmedicError(message, hint or self.details.get("hint"), self.details.get("trace"))


class Process:
    """Holds the parent's end of a worker's socket.

    `launch` starts the worker and calls `attach`. It is called a second time, and only a second,
    if the worker is killed from outside; the new worker then gets the same requests again.
    """

    def __init__(
        self,
        launch: Callable[["Process"], None],
        kill_memory: int | None,
        on_wait: Callable[[], None],
        restartable: bool = True,
    ) -> None:
        self.pid = 0
        self.alive = self.restarted = False
        self.notes: dict[str, Any] = {}
        self._launch, self._restartable = launch, restartable
        self._kill_memory, self._on_wait = kill_memory, on_wait
        self._reap: Callable[[], int] = lambda: 0
        self._too_large: str | None = None
        # The requests so far, and how many of them have had their reply.
        self._requests: list[Request[Any]] = []
        self._answered = 0

    def start(self) -> None:
        ours, self.their_end = socket.socketpair()
        self.channel = Channel(ours)
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._launch(self)
        except BaseException:
            self.close()
            raise

    def attach(self, pid: int, reap: Callable[[], int]) -> None:
        self.pid, self._reap, self.alive = pid, reap, True
        self.their_end.close()

    def send(self, request: Request[Reply], descriptors: Sequence[int] = ()) -> "Pending[Reply]":
        self._requests.append(request)
        self._write(request, descriptors)
        return Pending(self)

    def _write(self, request: Request[Any], descriptors: Sequence[int] = ()) -> None:
        self.notes = {}
        with suppress(OSError):  # `receive` will find the worker dead, and say why.
            self.channel.send(request, descriptors)

    def receive(self, timeout: float) -> Any:
        """The next reply. `Pending.result` gives it with its type."""
        try:
            return self._read(timeout)
        except Failure as failure:
            if failure.code != "killed" or self.restarted or not self._restartable:
                raise
            logger.info("a worker %s, so it is started again", failure.reason)
            self._restart(timeout)
            return self._read(timeout)
        finally:
            self._answered += 1

    def _restart(self, timeout: float) -> None:
        self.restarted = True
        self.start()
        for request in self._requests[: self._answered]:
            self._write(request)
            with suppress(Failure):  # If it ended the worker, the next reply will say so.
                self._read(timeout)
        for request in self._requests[self._answered :]:
            self._write(request)

    def _read(self, timeout: float) -> Any:
        if not self.alive:
            raise Failure("failed", "the worker has ended")
        deadline = time.monotonic() + timeout
        while True:
            try:
                message = self.channel.receive(_POLL)
            except EOFError:
                raise self._death() from None
            if message is None or "note" not in message:
                self._on_wait()
            if self._too_large:
                raise self._death()
            if message is None or "note" in message:
                self.notes |= message["note"] if message else {}
                if time.monotonic() > deadline:
                    self.close()
                    reason = f"gave no answer in {format_time(max(timeout, _POLL))}"
                    raise Failure("timeout", reason, self.notes)
            elif "failure" in message:
                failure = message["failure"]
                raise Failure(failure["status"], failure["reason"], self.notes | failure["details"])
            else:
                return message["result"]

    def enforce_memory(self) -> None:
        """RLIMIT_AS would not do: torch maps several times what it keeps resident."""
        if self.alive and self._kill_memory and (peak := self._peak()) > self._kill_memory:
            limit = format_size(self._kill_memory)
            self._too_large = f"used {format_size(peak)}, more than --kill-memory {limit}"
            self._kill()

    def _peak(self) -> int:
        import psutil

        with suppress(OSError):
            status = Path(f"/proc/{self.pid}/status").read_text()
            if match := re.search(r"VmHWM:\s*(\d+)", status):
                return int(match[1]) * 1024
        with suppress(psutil.Error):
            return int(psutil.Process(self.pid).memory_info().rss)
        return 0

    def _death(self) -> Failure:
        self.log.seek(max(0, self.log.seek(0, os.SEEK_END) - 4000))
        details = self.notes | {"debug": self.log.read().decode(errors="replace")}
        code = self.close()
        if self._too_large:
            return Failure("failed", self._too_large, details, "out-of-memory")
        if code < 0:
            name = signal.Signals(-code).name if -code in set(signal.Signals) else str(-code)
            if name in _OUTSIDE_SIGNALS:
                reason = f"was killed from outside, by {name}"
                reason += ", and so was the one before it" if self.restarted else ""
                return Failure("failed", reason, details | {"signal": name}, "killed")
            return Failure("crashed", f"died of {name}", details | {"signal": name})
        return Failure("crashed", f"exited with status {code}", details)

    def _kill(self) -> None:
        # The group holds what the worker started. A fork may not have made its group yet.
        for kill in (os.killpg, os.kill):
            with suppress(ProcessLookupError, PermissionError):
                kill(self.pid, signal.SIGKILL)

    def close(self) -> int:
        """End the worker, and return its exit code."""
        code = 0
        if self.alive:
            self._kill()
            self.alive = False
            code = self._reap()
        for resource in (self.channel.connection, self.their_end, self.log):
            resource.close()
        return code


@dataclass(frozen=True)
class Pending(Generic[Reply]):
    """A reply that is on its way. A worker replies in the order of the requests."""

    process: Process

    def result(self, timeout: float) -> Reply:
        reply: Reply = self.process.receive(timeout)
        return reply
