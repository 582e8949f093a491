"""What runs on a host: Dask starts one of our tasks, in a process of its own.

The task needs its own folder and environment, which a thread of a Dask worker cannot have.
"""

import ctypes
import os
import pickle
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchmedic.core import machine
from torchmedic.core.errors import TorchmedicError
from torchmedic.engine.cluster.uploads import mirrored, unpack
from torchmedic.engine.session import Session
from torchmedic.engine.settings import Settings
from torchmedic.records.run import Run

_PR_SET_PDEATHSIG = 1
_POLL = 0.2


@dataclass(frozen=True)
class Host:
    """`identity` is the running kernel's, so containers that share a machine count as one."""

    identity: str
    name: str
    cpu: str


@dataclass(frozen=True)
class Job:
    """`work` gets a session of its own, whose results have ids that start with `prefix`."""

    work: Callable[[Session], Any]
    command: str
    settings: Settings
    prefix: str
    folder: Path


@dataclass(frozen=True)
class JobResult:
    run: Run
    value: Any = None
    # The message, the hint and the trace of a TorchmedicError.
    error: tuple[str, str | None, str | None] | None = None

    def failure(self) -> TorchmedicError:
        assert self.error
        message, hint, trace = self.error
        return TorchmedicError(f"on {self.run.machine['host']}: {message}", hint, trace)

    def name_the_host(self) -> None:
        """In each finding, where those of several hosts are listed together."""
        for finding in self.run.findings:
            finding.message = f"on {self.run.machine['host']}, {finding.message}"
            finding.evidence["host"] = self.run.machine["host"]


def identify() -> Host:
    identity = platform.node()
    with suppress(OSError):
        identity = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return Host(identity, platform.node(), machine.cpu_name())


def _environment(under_nanny: bool) -> dict[str, str]:
    """Without the thread counts and the malloc setting that Dask gives its own workers."""
    import dask

    added: dict[str, Any] = {}
    for key in ("pre-spawn-environ", "environ") if under_nanny else ():
        added |= dask.config.get(f"distributed.nanny.{key}", {})
    theirs = {(name, str(value)) for name, value in added.items()}
    return {name: value for name, value in os.environ.items() if (name, value) not in theirs}


@contextmanager
def _turn(pause: Callable[[], None]) -> Iterator[int]:
    """This host to ourselves, also against the tasks of another command or cluster."""
    machine.require_posix("a host of --cluster")
    import fcntl

    path = Path(tempfile.gettempdir(), "torchmedic-host.lock")
    # Linux refuses O_CREAT on another user's file in a sticky folder.
    lock = os.open(path, os.O_RDONLY | (0 if path.exists() else os.O_CREAT), 0o644)
    try:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                pause()
        yield lock
    finally:
        os.close(lock)


def run_job(pickled: bytes, files: dict[str, bytes]) -> JobResult:
    from distributed import get_worker

    worker, job = get_worker(), pickle.loads(pickled)
    key = worker.get_current_task()

    def pause() -> None:
        # Dask cannot stop a running task. It only marks one whose client has given up or gone.
        if getattr(worker.state.tasks.get(key), "state", "cancelled") == "cancelled":
            raise InterruptedError("the task was cancelled")
        time.sleep(_POLL)

    with _turn(pause) as lock, tempfile.TemporaryDirectory(dir=worker.local_directory) as name:
        scratch = Path(name)
        unpack(files, scratch / "files")
        (folder := mirrored(scratch / "files", job.folder)).mkdir(parents=True, exist_ok=True)
        (scratch / "job").write_bytes(pickled)
        with (scratch / "log").open("wb") as log:
            child = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-c",
                    f"import {__name__} as h; h.main({os.getpid()})",
                    name,
                ],
                cwd=folder,
                env=_environment(bool(worker.nanny)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock],  # So that the lock lasts as long as the task does.
                start_new_session=True,
            )
        try:
            while child.poll() is None:
                pause()
        finally:
            child.terminate()
            child.wait()
        if child.returncode:
            said = (scratch / "log").read_text(errors="replace").strip().rpartition("\n")[2]
            raise ChildProcessError(f"it ended with status {child.returncode}. {said}".strip())
        outcome: JobResult = pickle.loads((scratch / "outcome").read_bytes())
        return outcome


def main(parent: int) -> None:
    """The task's process, which ends its workers and itself when the Dask worker goes."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    if os.getppid() != parent:
        sys.exit(1)
    scratch = Path(sys.argv[1])
    job: Job = pickle.loads((scratch / "job").read_bytes())
    most = int(0.8 * machine.available_memory())
    settings = replace(job.settings, kill_memory=min(job.settings.kill_memory or most, most))
    session = Session(job.command, settings)
    session.prefix = job.prefix
    try:
        with session:
            outcome = JobResult(session.run, job.work(session))
    except TorchmedicError as error:
        outcome = JobResult(session.run, error=(error.message, error.hint, error.trace))
    (scratch / "outcome").write_bytes(pickle.dumps(outcome))
