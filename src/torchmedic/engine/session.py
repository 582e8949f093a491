"""One measuring command: its run, its clock, its budget and its workers."""

import logging
import math
import platform
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from types import TracebackType
from typing import Self

from torchmedic.core import machine
from torchmedic.core.errors import TorchmedicError
from torchmedic.core.files import check_temporary_space, file_sizes
from torchmedic.engine.processes.launcher import Launcher
from torchmedic.engine.processes.process import Failure, Pending, Process
from torchmedic.engine.settings import Settings
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.protocol import Reply, Request
from torchmedic.records.protocol.load import Build, InspectModel, Rewrite
from torchmedic.records.run import Knobs, Result, Run, Variant, format_knobs
from torchmedic.records.runfile import save_run
from torchmedic.workloads.workload import RUN_FOLDER_VARIABLE, Workload

logger = logging.getLogger(__name__)

# Work is planned to fit the budget. At this multiple of it, whatever still runs is stopped.
OVERRUN = 1.15
_SAVE_INTERVAL = 1.0
# Of the free space in the temporary folder, for all that a run saves there.
_DISK_SHARE = 0.5
_HUBS = {"torchvision": ["torchvision"], "timm": ["timm"], "hf": ["transformers.modeling_utils"]}


class Progress:
    """Hears what a session is doing. This one says nothing."""

    def stage(self, text: str) -> None:
        pass

    def announce(self, text: str) -> None:
        """Something that the user should still see after the next stage has begun."""

    def confirm(self, question: str) -> bool:
        """Ask the user, if there is one. No answer is a no."""
        return False

    def tick(self, seconds_left: float) -> None:
        pass


# The command line sets it; a call from Python stays silent.
listener: ContextVar[Progress | None] = ContextVar("listener", default=None)


def _out_of_budget() -> Failure:
    return Failure("skipped", "the budget ran out", code="out-of-budget")


class Session:
    """Saves the run on entry, as trials end and on exit, which also ends every worker."""

    def __init__(
        self,
        command: str,
        settings: Settings,
        launcher: Launcher | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.settings, self.clock = settings, clock
        self.progress = listener.get() or Progress()
        self.launcher = launcher or Launcher(settings.kill_memory)
        self.launcher.on_wait = lambda: self.progress.tick(self.left)
        self._start, self._saved, self._overrun = clock(), -math.inf, OVERRUN
        started = datetime.now(UTC).isoformat(timespec="seconds")
        self.run = Run(
            command, started=started, options=asdict(settings), machine=machine.describe()
        )
        self._earlier_files = {path for path in settings.outputs.values() if path and path.exists()}
        # Seconds that the last fresh worker took to start and build its model.
        self.launch_time = 0.0
        # Of result ids, which must differ between the tasks of a cluster.
        self.prefix = "r"
        # The most bytes that its folder may hold.
        self.disk_limit = math.inf

    def __enter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory(prefix="torchmedic-")
        self.folder = Path(self._folder.name)
        self.disk_limit = _DISK_SHARE * shutil.disk_usage(self.folder).free
        self.launcher.base_environment[RUN_FOLDER_VARIABLE] = self._folder.name
        self.save()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        try:
            self.launcher.close()
        finally:
            self._folder.cleanup()
            self.run.complete = kind is None
            self.run.summary["elapsed"] = self.elapsed
            self._write_run()

    def disk_room(self) -> float:
        return self.disk_limit - sum(file_sizes(self.folder).values())

    def set_budget(self, seconds: float, overrun: float) -> None:
        """One that the user did not give. `overrun` takes the place of `OVERRUN`."""
        self.settings, self._overrun = replace(self.settings, budget=seconds), overrun
        if not self.settings.timeout_given:
            self.settings = replace(self.settings, timeout=seconds)
        self.run.options = asdict(self.settings)

    @property
    def elapsed(self) -> float:
        return self.clock() - self._start

    @property
    def left(self) -> float:
        return (self.settings.budget or math.inf) - self.elapsed

    @property
    def patience(self) -> float:
        """How long one answer may take."""
        return min(
            self.settings.timeout, self._overrun * (self.settings.budget or math.inf) - self.elapsed
        )

    @property
    def has_measured(self) -> bool:
        measured = any(result.status == "ok" for result in self.run.results)
        return measured or bool(self.run.findings) or self.run.complete

    def may_write(self, path: Path) -> bool:
        """A run that has measured nothing never replaces an earlier run's file."""
        return self.has_measured or path not in self._earlier_files

    def _write_run(self) -> None:
        if self.settings.json and self.may_write(self.settings.json):
            save_run(self.run, self.settings.json)

    def save(self, now: bool = False) -> None:
        """Save the run so far. If that fails the command goes on, and reports it at its end."""
        if now or self.clock() - self._saved >= _SAVE_INTERVAL:
            with suppress(TorchmedicError):
                self._write_run()
            self._saved = self.clock()

    def add_result(self, workload: Workload, knobs: Knobs, stage: str) -> Result:
        """A result that says it was cut short until its trial says otherwise."""
        name = f"{self.prefix}{len(self.run.results)}"
        result = Result(name, workload.name, dict(workload.params), dict(knobs), stage=stage)
        result.status, result.reason, result.host = "skipped", "not finished", platform.node()
        result.reason_code = "not-finished"
        self.run.results.append(result)
        return result

    def finish(self, result: Result, failure: Failure | None = None) -> None:
        result.status, result.reason, result.reason_code = "ok", None, None
        if failure:
            logger.info("%s: %s", format_knobs(result.knobs), failure.reason)
            result.status, result.reason = failure.status, failure.reason
            result.reason_code = failure.code
            result.details |= {k: v for k, v in failure.details.items() if v is not None}
        self.save()

    def start(self, knobs: Knobs, fresh: bool = False) -> Process:
        if self.patience <= 0:
            raise _out_of_budget()
        return self.launcher.start(knobs, fresh, self.patience)

    @contextmanager
    def worker(self, knobs: Knobs, fresh: bool = False) -> Iterator[Process]:
        process = self.start(knobs, fresh)
        try:
            yield process
        finally:
            process.close()

    @contextmanager
    def worker_with(self, workload: Workload, variant: Variant | None = None) -> Iterator[Process]:
        """A worker that holds the user's model, and `variant` of it if there is one."""
        with self.worker(variant.knobs if variant else self.settings.fixed_knobs) as process:
            self.call(process, Build(workload))
            if variant:
                self.call(process, Rewrite(variant))
            yield process

    def ask(self, workload: Workload, variant: Variant | None, request: Request[Reply]) -> Reply:
        """Of a worker that is started for this one request."""
        with self.worker_with(workload, variant) as process:
            return self.call(process, request)

    def own_knobs(self, variant: Variant) -> Knobs:
        """Without those that every variant has."""
        return variant.without(*self.settings.fixed_knobs).knobs

    def receive(self, pending: Pending[Reply]) -> Reply:
        patience = self.patience
        try:
            return pending.result(patience)
        except Failure as failure:
            check_temporary_space()  # Else the inputs or the variant would get the blame.
            if failure.status == "timeout" and patience < self.settings.timeout:
                raise _out_of_budget() from None
            raise

    def call(self, process: Process, request: Request[Reply]) -> Reply:
        return self.receive(process.send(request))

    def describe(self, workload: Workload, knobs: Knobs | None = None) -> ModelInfo:
        """Look at a workload. If it cannot run at all, that is the user's error."""
        knobs = self.settings.fixed_knobs if knobs is None else knobs
        self.progress.stage(f"loading {workload.name}")
        start = self.clock()
        self.launcher.preload(_HUBS.get(workload.target.partition(":")[0], []))
        try:
            with self.worker(knobs) as process:
                info = self.call(process, InspectModel(workload, knobs))
        except Failure as failure:
            self.finish(self.add_result(workload, knobs, "describe"), failure)
            raise self._cannot_run(workload, failure) from failure
        self.launch_time = max(self.launch_time, self.clock() - start - 3 * info.latency)
        self.launcher.preload(info.preload)
        self.run.notes += [note for note in info.notes if note not in self.run.notes]
        return info

    def _cannot_run(self, workload: Workload, failure: Failure) -> TorchmedicError:
        if failure.details.get("explained"):
            return failure.as_error()
        if self.patience <= 0:
            return TorchmedicError(
                f"--budget {self.settings.budget:g}s is too small: it ran out while loading "
                f"{workload.name}",
                f"give at least --budget {max(60, math.ceil(10 * self.elapsed))}s",
            )
        hints = {"timeout": "give a longer --timeout", "crashed": "--debug shows its last output"}
        return failure.as_error(f"{workload.name} cannot run: ", hints.get(failure.status))
