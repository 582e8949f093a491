"""Set-ups of several workers, each really run at once, in shuffled windows."""

import random
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from torchmedic.core import stats
from torchmedic.core.model_info import ModelInfo
from torchmedic.core.protocol import Reply, Request
from torchmedic.core.protocol.load import Load
from torchmedic.core.protocol.measure import ReadFootprint, ServeWindow, WarmUp
from torchmedic.core.records import Metric, Result, Variant
from torchmedic.core.workload import Workload
from torchmedic.engine.measure.interleave import KEPT_SAMPLES, MIN_ROUNDS, Schedule
from torchmedic.engine.processes.process import Failure, Pending, Process
from torchmedic.engine.session import Session

# Several of the scheduler's slices and of a cgroup quota's periods.
_WINDOW_SECONDS = 0.25
# A window has at least these requests for each worker, so that its ragged end counts for little.
_LEAST_REQUESTS = 4
# Every worker has its orders by then.
_LEAD_SECONDS = 0.02


@dataclass(frozen=True)
class Setup:
    variant: Variant
    workers: int


@dataclass
class _Crew:
    setup: Setup
    result: Result
    processes: list[Process] = field(default_factory=list)
    failed: bool = False
    # The seconds and the requests of each window, launch by launch.
    windows: list[list[tuple[float, int]]] = field(default_factory=list)
    latencies: list[float] = field(default_factory=list)
    footprints: list[int] = field(default_factory=list)

    def dismiss(self) -> None:
        while self.processes:
            self.processes.pop().close()


def _each(windows: Sequence[tuple[float, int]]) -> float:
    return sum(seconds for seconds, _ in windows) / sum(count for _, count in windows)


class LoadTest:
    """Records a result for each set-up, and a comparison of its throughput with the first's."""

    def __init__(
        self, session: Session, workload: Workload, info: ModelInfo, schedule: Schedule
    ) -> None:
        self.session, self.workload, self.info, self.schedule = session, workload, info, schedule
        self.shuffler = random.Random(f"{session.settings.seed} {schedule.stage}")
        self.crews: list[_Crew] = []
        self.next_request = 0

    def run(self, setups: Sequence[Setup]) -> list[Result]:
        session = self.session
        for setup in setups:
            named = replace(self.workload, params=self.workload.params | {"workers": setup.workers})
            result = session.add_result(named, setup.variant.knobs, self.schedule.stage)
            self.crews.append(_Crew(setup, result))
        for launch in range(self.schedule.launches):
            start = session.clock()
            try:
                self._launch()
                self._rounds()
            except Failure:  # Out of time. The launches so far stand.
                for crew in self.crews:
                    del crew.windows[launch:]
                break
            finally:
                for crew in self.crews:
                    crew.dismiss()
            if session.clock() - start > session.left + self._slack():
                break
        for crew in self._sound():
            self._record(crew)
        return [crew.result for crew in self.crews]

    def _slack(self) -> float:
        return 0.05 * (self.session.settings.budget or 0)

    def _sound(self) -> list[_Crew]:
        return [crew for crew in self.crews if not crew.failed]

    @contextmanager
    def _attempt(self, crew: _Crew) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            if failure.status == "skipped" and crew.windows[1:]:
                raise
            crew.failed = True
            crew.dismiss()
            self.session.finish(crew.result, failure)

    def _ask(self, crew: _Crew, request: Request[Reply]) -> list[Reply]:
        replies = [process.send(request) for process in crew.processes]
        return [self.session.receive(reply) for reply in replies]

    def _launch(self) -> None:
        self.session.launcher.settle(self.session.patience)
        for crew in self._sound():
            crew.windows.append([])
            with self._attempt(crew):
                for _ in range(crew.setup.workers):
                    crew.processes.append(self.session.start(crew.setup.variant.knobs, fresh=True))
                    crew.processes[-1].send(Load(self.workload, crew.setup.variant))
        for crew in self._sound():
            with self._attempt(crew):
                for process in crew.processes:
                    self.session.receive(Pending[float](process))
                self._ask(crew, WarmUp())

    def _rounds(self) -> None:
        clock, start = self.session.clock, self.session.clock()
        count = least = _LEAST_REQUESTS * max(crew.setup.workers for crew in self.crews)
        rounds = 0
        while crews := self._sound():
            self.shuffler.shuffle(crews)
            for crew in crews:
                with self._attempt(crew):
                    self._window(crew, count)
            self.next_request, rounds, spent = (
                self.next_request + count,
                rounds + 1,
                clock() - start,
            )
            if spent / rounds > self.session.left + self._slack():
                break
            if spent >= self.schedule.seconds and rounds >= MIN_ROUNDS:
                break
            slowest = max((_each(crew.windows[-1]) for crew in self._sound()), default=1)
            count = max(least, round(_WINDOW_SECONDS / slowest))
        for crew in self._sound():
            with self._attempt(crew):
                # Mapped files count once, however many other processes happen to share them.
                sizes = self._ask(crew, ReadFootprint())
                crew.footprints.append(sum(s.own for s in sizes) + max(s.files for s in sizes))

    def _window(self, crew: _Crew, count: int) -> None:
        """Where requests differ, every set-up gets the same ones. Else each gets the same time."""
        answers = self._ask(
            crew,
            ServeWindow(
                begin=time.monotonic() + _LEAD_SECONDS,
                seconds=max(_WINDOW_SECONDS, _LEAST_REQUESTS * self.info.latency),
                queue=str(self.session.folder / f"queue-{crew.result.id}-{self.next_request}"),
                start=self.next_request,
                count=count if self.info.varying else None,
            ),
        )
        served = [latency for answer in answers for latency in answer.latency]
        # The mean, since a server's queue does not run dry while the last request finishes.
        seconds = statistics.fmean(answer.elapsed for answer in answers)
        crew.windows[-1].append((seconds, len(served)))
        crew.latencies += served

    def _record(self, crew: _Crew) -> None:
        result, times, baseline = crew.result, crew.latencies, self.crews[0]
        windows = [window for launch in crew.windows for window in launch]
        result.metrics = stats.latency_metrics(times) | {
            "latency_max": Metric(max(times), "s"),
            "requests": Metric(len(times), ""),
            "throughput": Metric(1 / _each(windows), "requests/s"),
            "pss_total": Metric(statistics.median_high(crew.footprints), "B"),
        }
        result.samples = {"latency": times[:: -(-len(times) // KEPT_SAMPLES)], "windows": windows}
        self.session.finish(result)
        if crew is baseline or baseline.failed:
            return
        sides = [
            map(_each, side.windows if side.windows[1:] else [[w] for w in side.windows[0]])
            for side in (baseline, crew)
        ]
        pairs = list(zip(*sides, strict=True))
        timing = stats.compare(baseline.result.id, result.id, pairs, len(crew.windows))
        self.session.run.comparisons.append(timing)
