"""Hands tasks to hosts, one at a time each, and hands a lost one out again."""

import math
import pickle
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchmedic.core.errors import TorchmedicError
from torchmedic.engine.cluster import uploads
from torchmedic.engine.cluster.connection import Hosts, connect
from torchmedic.engine.cluster.host import Host, Job, JobResult, run_job
from torchmedic.engine.session import Session
from torchmedic.workloads.workload import Workload

ATTEMPTS = 3
# How long a cluster may have no suitable worker, as it does while a nanny restarts one.
VACANT_SECONDS = 30.0
_POLL = 0.25


@dataclass
class Task:
    """Work that stays whole on one host. `work` must pickle, and so must what it returns."""

    label: str
    work: Callable[[Session], Any]
    # The kind of CPU that it needs, if it needs one.
    cpu: str | None = None
    # By default, an even part of what the command has left when the task first starts.
    budget: float | None = None
    attempts: int = 0


@dataclass(frozen=True)
class _Running:
    index: int
    address: str
    host: Host
    future: Any


@contextmanager
def open_cluster(session: Session, workloads: Iterable[Workload] = ()) -> Iterator["Cluster"]:
    """The files of `workloads` go to each host. Tasks name them through `uploads.portable`."""
    address, files = str(session.settings.cluster), uploads.pack(workloads)
    session.progress.stage(f"connecting to the cluster {address}")
    with connect(address) as client:
        try:
            yield Cluster(session, client, files)
        except OSError as error:
            raise TorchmedicError(
                f"--cluster {address}: the scheduler was lost: {error}",
                "--json FILE keeps the results that had come in",
            ) from error


class Cluster:
    def __init__(self, session: Session, client: Any, files: dict[str, bytes]) -> None:
        self.session, self.client, self.files = session, client, files
        self._hosts = Hosts(client)
        self._sent: dict[str, Any] = {}
        self._jobs = 0

    def hosts(self, cpus: Iterable[str | None] = (None,)) -> dict[str, Host]:
        """By worker address, once there is a host with one of `cpus`. None stands for any."""
        deadline, wanted = time.monotonic() + VACANT_SECONDS, set(cpus)
        while True:
            hosts = self._hosts.now()
            if any(wanted & {None, host.cpu} for host in hosts.values()):
                return hosts
            if time.monotonic() > deadline:
                kind = "" if None in wanted else f" on {' or '.join(map(str, wanted))}"
                raise TorchmedicError(
                    f"--cluster {self.session.settings.cluster} has had no worker{kind} "
                    f"for {VACANT_SECONDS:g} s",
                    f"start one with: dask worker {self.session.settings.cluster}",
                )
            self._pause()

    def run(self, tasks: Sequence[Task]) -> Iterator[tuple[int, JobResult]]:
        """Each task's place and outcome as it ends, with what it measured added to the run."""
        waiting = list(range(len(tasks)))
        running: list[_Running] = []
        try:
            while waiting or running:
                hosts = self._hosts.now() if running else self.hosts(tasks[i].cpu for i in waiting)
                for started in [t for t in running if t.future.done() or t.address not in hosts]:
                    running.remove(started)
                    if outcome := self._collect(started, tasks[started.index]):
                        yield started.index, outcome
                    else:
                        waiting.insert(0, started.index)
                        hosts = self._hosts.now()
                count = len({host.identity for host in hosts.values()})
                for address, host in hosts.items():
                    index = next((i for i in waiting if tasks[i].cpu in (None, host.cpu)), None)
                    busy = any(started.host.identity == host.identity for started in running)
                    if index is not None and not busy and self._send_files(address):
                        turns = math.ceil(len(waiting) / count)
                        waiting.remove(index)
                        future = self._submit(tasks[index], address, host, turns)
                        running.append(_Running(index, address, host, future))
                self._pause()
        finally:
            if running and self.client.status == "running":
                self.client.cancel([started.future for started in running])

    def _pause(self) -> None:
        self.session.progress.tick(self.session.left)
        time.sleep(_POLL)

    def _send_files(self, address: str) -> bool:
        """False if the worker left meanwhile."""
        try:
            if address not in self._sent:
                # In a list, or Dask would take the dict for several values.
                sent = self.client.scatter([self.files], [address], hash=False, timeout=2)
                self._sent[address] = sent[0]
        except (OSError, KeyError):  # Dask raises the second for an address that it has forgotten.
            if address in self._hosts.now():
                raise
        return address in self._sent

    def _submit(self, task: Task, address: str, host: Host, turns: int) -> Any:
        session = self.session
        session.progress.stage(f"{task.label} on {host.name}")
        if task.budget is None and session.settings.budget:
            task.budget = max(session.left, 1e-3) / turns
        task.attempts += 1
        self._jobs += 1
        settings = replace(session.settings, json=None, html=None, cluster=None, budget=task.budget)
        job = Job(task.work, session.run.command, settings, f"j{self._jobs}r", Path.cwd())
        arguments = pickle.dumps(job), self._sent[address]
        return self.client.submit(run_job, *arguments, workers=[address], pure=False)

    def _collect(self, started: _Running, task: Task) -> JobResult | None:
        """None if the task was lost and is to run again."""
        run, future, cause = self.session.run, started.future, "its Dask worker left"
        if future.status == "error" and isinstance(future.exception(), ChildProcessError):
            cause = str(future.exception())
        elif future.status == "error":
            cause = repr(future.exception())
        elif future.status == "finished":
            try:
                return self._merge(future.result(self.session.settings.timeout), started.host)
            except (TimeoutError, CancelledError):
                pass  # The worker left with the outcome.
        future.cancel()
        self._sent.pop(started.address, None)
        if task.attempts >= ATTEMPTS:
            raise TorchmedicError(
                f"{task.label} was lost {ATTEMPTS} times, last on {started.host.name}: {cause}",
                "read the Dask worker's log; if the host ran out of memory, lower --kill-memory",
            )
        run.notes.append(
            f"{task.label} was lost on {started.host.name} ({cause}), and queued again."
        )
        return None

    def _merge(self, outcome: JobResult, host: Host) -> JobResult:
        run, theirs = self.session.run, outcome.run
        run.results += theirs.results
        run.comparisons += theirs.comparisons
        run.findings += theirs.findings
        run.notes += [note for note in dict.fromkeys(theirs.notes) if note not in run.notes]
        machines = run.summary.setdefault("hosts", {})
        machines[host.name] = theirs.machine
        # The run's machine is where it was measured, which this one is not.
        run.machine = theirs.machine | {
            key: "; ".join(sorted({str(machine[key]) for machine in machines.values()}))
            for key in ("host", "cpu", "torch")
        }
        self.session.save()
        return outcome
