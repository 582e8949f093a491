"""The trial loop: variants in workers of their own, timed in short, shuffled blocks."""

import itertools
import math
import random
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torchmedic.core import noise, stats
from torchmedic.core.model_info import ModelInfo
from torchmedic.core.protocol import Reply, Request
from torchmedic.core.protocol.load import Load
from torchmedic.core.protocol.measure import ReadMemory, ServeLargest, TimeBlock, WarmUp
from torchmedic.core.protocol.sparse import LoadProduct, TimeProducts, WarmUpProduct
from torchmedic.core.records import Comparison, Metric, Result, Variant
from torchmedic.core.workload import Workload
from torchmedic.engine.processes.process import Failure, Pending, Process
from torchmedic.engine.session import Session

# Short enough that both sides of a round meet the same noise, and long enough to dwarf a switch.
BLOCK_SECONDS = 0.015
MIN_ROUNDS = 4
# A call this long sweeps the CPU's caches by itself, so an untimed one before it buys nothing.
LONG_CALL = 0.05
# A screen goes on for up to this many times its seconds while a likely winner is undecided.
PATIENCE = 2.5
# Per-call samples of one fixed shape are thinned to this many in the run file.
KEPT_SAMPLES = 2000
# How far a single pair of long calls is taken to be off by chance.
_ONE_SAMPLE = 1.12
# A busy machine may hold a worker up for this long, so less proves nothing against it.
_LONGEST_STALL = 0.3


@dataclass(frozen=True)
class Schedule:
    """How a race is run. `seconds` is the time for the blocks of one launch, all variants together.

    With `requests` it is a replay: one pass with no untimed call, cut short only by `seconds`.
    A `screen` drops hopeless variants, and ends once every verdict is clear; looking that often
    favours luck, so its figures only steer a search.
    """

    stage: str
    seconds: float
    launches: int = 1
    fresh: bool = False
    requests: int | None = None
    screen: bool = False
    # Whether peak memory must include the largest request, even if none was drawn.
    largest: bool = False
    # Whether the workload is a sparse product in place of a model.
    sparse: bool = False


@dataclass
class _Entry:
    workload: Workload
    variant: Variant
    result: Result
    process: Process | None = None
    failure: Failure | None = None
    # The total time of each block, launch by launch.
    blocks: list[list[float]] = field(default_factory=list)
    samples: dict[str, list[Any]] = field(default_factory=dict)
    readings: list[dict[str, Metric]] = field(default_factory=list)


def least_seconds(info: ModelInfo) -> float:
    """What the fewest rounds take for one variant that is as fast as the baseline."""
    return MIN_ROUNDS * (1 if info.latency > LONG_CALL else 3) * info.mean_latency


def steering(info: ModelInfo, old: Result, new: Result) -> Comparison | None:
    """For a search: `new` against `old` from one launch of one race, unless either failed."""
    if old.status != "ok" or new.status != "ok":
        return None
    pairs = list(zip(old.samples["blocks"][0], new.samples["blocks"][0], strict=False))
    return stats.estimate(old.id, new.id, pairs, info.varying)


def race(
    session: Session,
    workload: Workload | Sequence[Workload],
    info: ModelInfo,
    variants: Sequence[Variant],
    schedule: Schedule,
) -> list[Result]:
    """Record a result for each variant, and a comparison of each with the first.

    The variants share `workload`, or have one each that serves the same requests.
    """
    return _Race(session, workload, info, variants, schedule).run()


class _Race:
    def __init__(
        self,
        session: Session,
        workload: Workload | Sequence[Workload],
        info: ModelInfo,
        variants: Sequence[Variant],
        schedule: Schedule,
    ) -> None:
        self.session, self.info, self.schedule = session, info, schedule
        workloads = [workload] * len(variants) if isinstance(workload, Workload) else workload
        self.entries = [
            _Entry(own, variant, session.add_result(own, variant.knobs, schedule.stage))
            for own, variant in zip(workloads, variants, strict=True)
        ]
        self.replay = schedule.requests is not None
        self.shuffler = random.Random(f"{session.settings.seed} {self.entries[0].result.id}")
        self.next_request = 0
        self.cut_short = False
        self.lead = not self.replay and info.latency < LONG_CALL

    def run(self) -> list[Result]:
        for launch in range(self.schedule.launches):
            start = self.session.clock()
            try:
                self._launch()
                self._rounds()
                for entry in self._running():
                    self._retire(entry)
            finally:
                for entry in self.entries:
                    if entry.process:
                        entry.process.close()
            if launch and self.cut_short:  # A few blocks would count as a whole launch pair.
                for entry in self.entries:
                    del entry.blocks[launch:]
            self._record()
            if self.session.clock() - start > self.session.left + self._slack():
                break
        for entry in self.entries[1:]:
            if comparison := self._compare(entry, final=True):
                self.session.run.comparisons.append(comparison)
        return [entry.result for entry in self.entries]

    def _slack(self) -> float:
        """The part of the allowed overrun that a race may use."""
        return 0.1 * (self.session.settings.budget or 0)

    def _running(self) -> list[_Entry]:
        return [entry for entry in self.entries if entry.process and entry.process.alive]

    @contextmanager
    def _attempt(self, entry: _Entry) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            entry.failure = failure
            if entry.process:
                entry.process.close()
            self.session.finish(entry.result, failure)

    def _call(self, entry: _Entry, request: Request[Reply]) -> Reply:
        assert entry.process
        return self.session.call(entry.process, request)

    def _launch(self) -> None:
        """Nothing is timed yet, so the workers load side by side."""
        entries = [entry for entry in self.entries if not entry.failure]
        self.shuffler.shuffle(entries)
        if not self.schedule.fresh:
            self.session.launcher.prepare([entry.variant.knobs for entry in entries])
        for entry in entries:
            entry.blocks.append([])
            entry.readings.append({})
            with self._attempt(entry):
                entry.process = self.session.start(entry.variant.knobs, self.schedule.fresh)
                load: Request[Any] = (
                    LoadProduct(entry.workload.params, entry.variant.knobs)
                    if self.schedule.sparse
                    else Load(entry.workload, entry.variant)
                )
                entry.process.send(load)
        self.session.launcher.settle(self.session.patience)
        for entry in self._running():
            with self._attempt(entry):
                assert entry.process
                if (
                    seconds := self.session.receive(Pending[float | None](entry.process))
                ) is not None:
                    entry.readings[-1]["setup_time"] = Metric(seconds, "s")
        for entry in [] if self.replay else self._running():
            with self._attempt(entry):
                entry.readings[-1]["warmup_time"] = Metric(
                    self._call(entry, WarmUpProduct() if self.schedule.sparse else WarmUp()), "s"
                )

    def _rounds(self) -> None:
        start, first, count = self.session.clock(), self.next_request, 1
        for done in itertools.count(1):
            running = self._running()
            self.shuffler.shuffle(running)
            for entry in running:
                with self._attempt(entry):
                    self._block(entry, count)
            self.next_request += count
            if self.schedule.screen:
                self._drop_hopeless(done)
            spent, served = self.session.clock() - start, self.next_request - first
            if self._finished(done, spent, served):
                return
            slowest = max(sum(entry.blocks[-1]) for entry in self._running()) / served
            # A block's untimed call costs as much as a timed one, unless it is a small primer.
            least = 2 if self.lead and not self.info.varying else 1
            count = min(max(least, round(BLOCK_SECONDS / slowest)), 1000)
            count = min(count, (self.schedule.requests or served + count) - served)

    def _block(self, entry: _Entry, count: int) -> None:
        block = TimeBlock(self.next_request, count, self.replay, self.lead)
        samples: Any = self._call(entry, TimeProducts(count) if self.schedule.sparse else block)
        entry.blocks[-1].append(sum(samples["latency"]))
        for name, values in samples.items():
            entry.samples.setdefault(name, []).extend(values)

    def _finished(self, rounds: int, spent: float, served: int) -> bool:
        running = self._running()
        if not running or served == self.schedule.requests:
            return True
        seconds = self.schedule.seconds
        if self.schedule.screen:
            timings = [timing for entry in running if (timing := self._compare(entry))]
            if not timings and len(self.entries) > 1:
                return True
            undecided = [timing for timing in timings if timing.verdict == "inconclusive"]
            if not (undecided or self.info.varying or self.replay) and rounds >= 8:
                return True
            if any(abs(math.log(timing.speedup)) > 2 * noise.MARGIN for timing in undecided):
                seconds *= PATIENCE
        # Over several launches the pairs are launches, which then need fewer rounds each.
        if spent >= seconds and rounds >= MIN_ROUNDS / min(2, self.schedule.launches):
            return True
        self.cut_short = self.session.left + self._slack() < spent / rounds
        return self.cut_short

    def _drop_hopeless(self, rounds: int) -> None:
        """Growth is comparable only over the same requests, so where it counts, more may stay."""
        lenient = self.replay or self.info.varying or rounds < 8
        limit = 1 / 4 if rounds < MIN_ROUNDS else 1 / 1.3 if lenient else 1 - noise.MARGIN
        for entry in self._running():
            early = rounds < MIN_ROUNDS and sum(entry.blocks[-1]) < _LONGEST_STALL
            timing = None if early else self._compare(entry)
            if timing and (timing.high or timing.speedup) < limit:
                self._retire(entry)

    def _retire(self, entry: _Entry) -> None:
        with self._attempt(entry):
            if self.schedule.largest and self.info.varying:
                self._call(entry, ServeLargest())
            sizes = {} if self.schedule.sparse else self._call(entry, ReadMemory())
            entry.readings[-1] |= {name: Metric(size, "B") for name, size in sizes.items()}
            assert entry.process
            entry.process.close()

    def _compare(self, entry: _Entry, final: bool = False) -> Comparison | None:
        """On the blocks that both ran, which held the same requests."""
        baseline = self.entries[0]
        if entry is baseline or entry.failure or baseline.failure:
            return None
        launches = [
            list(zip(theirs, ours, strict=False))
            for theirs, ours in zip(baseline.blocks, entry.blocks, strict=True)
        ]
        totals = [(sum(a for a, _ in pairs), sum(b for _, b in pairs)) for pairs in launches]
        pairs = totals if len(launches) > 1 else launches[0]
        if not (final or self.info.varying):
            return stats.estimate(baseline.result.id, entry.result.id, pairs, False)
        return stats.compare(baseline.result.id, entry.result.id, pairs, len(launches))

    def _record(self) -> None:
        for entry in self.entries:
            if entry.failure:
                continue
            times, result = entry.samples["latency"], entry.result
            result.metrics = stats.latency_metrics(times) | {"requests": Metric(len(times), "")}
            for name, metric in entry.readings[-1].items():
                middle = statistics.median_high(reading[name].value for reading in entry.readings)
                result.metrics[name] = Metric(middle, metric.unit)
            step = 1 if self.replay or self.info.varying else -(-len(times) // KEPT_SAMPLES)
            result.samples = {name: values[::step] for name, values in entry.samples.items()}
            result.samples["blocks"] = [list(blocks) for blocks in entry.blocks]
            self.session.finish(result)
