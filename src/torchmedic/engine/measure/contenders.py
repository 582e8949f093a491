"""What an interleaved benchmark times: one worker, a group of workers, or a sparse product."""

import math
import statistics
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchmedic.engine.measure.schedule import LONG_CALL, Schedule, requests_per_caller
from torchmedic.engine.measure.tokens import seconds_for_equal_work, token_metrics
from torchmedic.engine.processes.process import Pending, Process
from torchmedic.engine.session import Session
from torchmedic.records import stats
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.protocol import Reply, Request, measure, sparse
from torchmedic.records.protocol.load import Load
from torchmedic.records.run import Metric, Variant
from torchmedic.workloads.workload import Workload

# Per-call samples of one fixed shape are thinned to this many in the run file.
KEPT_SAMPLES = 2000


class TimedBlock(NamedTuple):
    seconds: float
    requests: int


@dataclass
class Launch:
    """What one set of a contender's workers measured, from their start to their end."""

    blocks: list[TimedBlock] = field(default_factory=list)
    samples: list[measure.Samples] = field(default_factory=list)
    metrics: dict[str, Metric] = field(default_factory=dict)
    total: TimedBlock = field(default=TimedBlock(0.0, 0))

    def add(self, block: TimedBlock, samples: measure.Samples) -> None:
        self.blocks.append(block)
        self.samples.append(samples)
        self.total = TimedBlock(
            self.total.seconds + block.seconds, self.total.requests + block.requests
        )

    def match_tokens(self, baseline: "Launch") -> None:
        """Count the latest block as if it had written as many tokens as the baseline's."""
        own, theirs = self.samples[-1], baseline.samples[-1]
        if "tokens" in own and "tokens" in theirs:
            block, seconds = self.blocks[-1], seconds_for_equal_work(own, theirs)
            self.total = self.total._replace(seconds=self.total.seconds - block.seconds + seconds)
            self.blocks[-1] = block._replace(seconds=seconds)


@dataclass(eq=False)
class Contender:
    """A variant of a model in one worker. Each method may raise a `Failure`."""

    session: Session
    workload: Workload
    info: ModelInfo
    variant: Variant
    schedule: Schedule
    workers: int = 1
    # Short enough that both sides of a round meet the same noise, and long enough to dwarf the
    # switch between them.
    block_seconds = 0.015

    def __post_init__(self) -> None:
        self.result = self.session.add_result(
            self.workload, self.variant.knobs, self.schedule.stage
        )
        self.launches: list[Launch] = []
        self.processes: list[Process] = []
        self._loading: list[Pending[Any]] = []
        # Whether each block begins with an untimed call.
        self._lead = not self.schedule.replay and self.info.latency < LONG_CALL

    @property
    def least_requests(self) -> int:
        """In a block. Its untimed call costs as much as a timed one, unless sizes vary."""
        if self.workload.at_once > 1:
            return self.workload.at_once * requests_per_caller(self.info)
        return 2 if self._lead and not self.info.varying else 1

    def start(self) -> None:
        """Start the workers, without waiting for them to load."""
        self.launches.append(Launch())
        for _ in range(self.workers):
            self.processes.append(self.session.start(self.variant.knobs, self.schedule.fresh))
        self._loading = [process.send(self._load_request()) for process in self.processes]

    def _load_request(self) -> Request[Any]:
        return Load(self.workload, self.variant)

    def wait_until_loaded(self) -> None:
        seconds = [self.session.receive(reply) for reply in self._loading]
        if seconds[0] is not None:
            self.launches[-1].metrics["setup_time"] = Metric(seconds[0], "s")

    def _ask(self, request: Request[Reply]) -> list[Reply]:
        replies = [process.send(request) for process in self.processes]
        return [self.session.receive(reply) for reply in replies]

    def _warm_up_request(self) -> Request[float]:
        return measure.WarmUp()

    def warm_up(self) -> None:
        seconds = max(self._ask(self._warm_up_request()))
        self.launches[-1].metrics["warmup_time"] = Metric(seconds, "s")

    def _block_request(self, start: int, count: int) -> Request[measure.Samples]:
        return measure.TimeBlock(start, count, self.schedule.replay, self._lead)

    def run_block(self, start: int, count: int) -> None:
        """Serve `count` requests from number `start`."""
        [samples] = self._ask(self._block_request(start, count))
        # Calls that overlap take less time together than their latencies add up to.
        seconds = sum(samples.pop("elapsed", samples["latency"]))
        self.launches[-1].add(TimedBlock(seconds, count), samples)

    def read_memory(self) -> dict[str, int]:
        if self.schedule.largest and self.info.varying:
            self._ask(measure.ServeLargest())
        return self._ask(measure.ReadMemory())[0]

    def retire(self) -> None:
        sizes = self.read_memory()
        self.launches[-1].metrics |= {name: Metric(size, "B") for name, size in sizes.items()}
        self.close()

    def close(self) -> None:
        while self.processes:
            self.processes.pop().close()

    def _all_samples(self) -> dict[str, list[Any]]:
        merged: dict[str, list[Any]] = {}
        for launch in self.launches:
            for samples in launch.samples:
                series: dict[str, Any] = dict(samples)
                for name, values in series.items():
                    merged.setdefault(name, []).extend(values)
        return merged

    def record(self) -> None:
        """Write the launches so far into the result."""
        result, samples = self.result, self._all_samples()
        times = samples["latency"]
        result.metrics = stats.latency_metrics(times) | {"requests": Metric(len(times), "")}
        result.metrics |= token_metrics(samples)
        for name, metric in self.launches[-1].metrics.items():
            values = [launch.metrics[name].value for launch in self.launches]
            result.metrics[name] = Metric(statistics.median_high(values), metric.unit)
        step = 1 if self._keeps_every_sample() else math.ceil(len(times) / KEPT_SAMPLES)
        result.samples = {name: values[::step] for name, values in samples.items()}
        self._record_blocks()

    def _keeps_every_sample(self) -> bool:
        return self.schedule.replay or self.info.varying

    def _record_blocks(self) -> None:
        self.result.samples["blocks"] = [
            [block.seconds for block in launch.blocks] for launch in self.launches
        ]


class SparseProduct(Contender):
    """A product of the sparse study, in a worker that need not have torch."""

    def _load_request(self) -> Request[Any]:
        return sparse.LoadProduct(self.workload.params, self.variant.knobs)

    def _warm_up_request(self) -> Request[float]:
        return sparse.WarmUpProduct()

    def _block_request(self, start: int, count: int) -> Request[measure.Samples]:
        return sparse.TimeProducts(count)

    def read_memory(self) -> dict[str, int]:
        """A fork's resident memory says little, and the study counts the exact bytes itself."""
        return {}


class WorkerGroup(Contender):
    """A load test: several workers that really serve at once. Its block is a window of time."""

    # Several of the scheduler's slices and of a cgroup quota's periods.
    block_seconds = 0.25
    # For each worker in a window, so that the window's ragged end counts for little.
    _LEAST_REQUESTS_EACH = 4
    # Every worker has its orders by then.
    _NOTICE_SECONDS = 0.02
    # A model that makes graphs in more windows than this will go on doing so.
    _MOST_REPEATS = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        self.result.params["workers"] = self.workers
        self._repeats = 0

    @property
    def least_requests(self) -> int:
        return self._LEAST_REQUESTS_EACH * self.workers * self.workload.at_once

    def run_block(self, start: int, count: int) -> None:
        """Where requests differ, every group gets the same ones. Else each gets the same time."""
        restarts = sum(process.restarted for process in self.processes)
        request = measure.ServeWindow(
            begin=time.monotonic() + self._NOTICE_SECONDS,
            seconds=max(self.block_seconds, self._LEAST_REQUESTS_EACH * self.info.latency),
            queue=str(self.session.folder / f"queue-{self.result.id}-{start}-{self._repeats}"),
            start=start,
            count=count if self.info.varying else None,
        )
        windows = self._ask(request)
        set_up = any(each.made_graphs for each in windows) and self._repeats < self._MOST_REPEATS
        if set_up or sum(process.restarted for process in self.processes) > restarts:
            self._repeats += 1
            self.run_block(start, count)  # That window says nothing of steady serving.
            return
        served = [latency for window in windows for latency in window.latency]
        # The mean, since a server's queue does not run dry while the last request finishes.
        seconds = statistics.fmean(window.elapsed for window in windows)
        self.launches[-1].add(TimedBlock(seconds, len(served)), {"latency": served})

    def read_memory(self) -> dict[str, int]:
        """Mapped files count once, however many other processes happen to share them."""
        sizes = self._ask(measure.ReadFootprint())
        return {"pss_total": sum(size.own for size in sizes) + max(size.files for size in sizes)}

    def _keeps_every_sample(self) -> bool:
        return False

    def _record_blocks(self) -> None:
        windows = [block for launch in self.launches for block in launch.blocks]
        seconds, requests = map(sum, zip(*windows, strict=True))
        self.result.samples["windows"] = [list(window) for window in windows]
        self.result.metrics |= {
            "latency_max": Metric(max(self._all_samples()["latency"]), "s"),
            "throughput": Metric(requests / seconds, "requests/s"),
        }
