"""The one measuring loop: contenders in workers of their own, timed in short, shuffled blocks."""

import itertools
import logging
import random
from collections.abc import Callable, Sequence

from torchmedic.engine.measure import early_stopping
from torchmedic.engine.measure.contenders import Contender
from torchmedic.engine.measure.schedule import MIN_ROUNDS, Schedule
from torchmedic.engine.processes.process import Failure
from torchmedic.engine.session import Session
from torchmedic.records import noise, stats
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Comparison, Result, Variant
from torchmedic.workloads.workload import Workload

logger = logging.getLogger(__name__)

# The part of the budget by which a benchmark may overrun it, to finish what it has begun.
_SLACK = 0.12
_MOST_REQUESTS_IN_A_BLOCK = 1000


def benchmark(
    session: Session,
    workload: Workload | Sequence[Workload],
    info: ModelInfo,
    variants: Sequence[Variant],
    schedule: Schedule,
) -> list[Result]:
    """Interleave `variants`, which share `workload` or have one each with the same requests."""
    workloads = [workload] * len(variants) if isinstance(workload, Workload) else workload
    pairs = zip(workloads, variants, strict=True)
    return interleave([Contender(session, own, info, variant, schedule) for own, variant in pairs])


def interleave(contenders: Sequence[Contender]) -> list[Result]:
    """Record a result for each contender, and a comparison of each with the first."""
    _Benchmark(contenders).run()
    return [contender.result for contender in contenders]


class _OutOfBudget(Exception):
    """Ends a launch that is not the first. The launches before it stand."""


class _Benchmark:
    def __init__(self, contenders: Sequence[Contender]) -> None:
        self.baseline = contenders[0]
        self.session, self.schedule = self.baseline.session, self.baseline.schedule
        # Those that have not failed.
        self.sound = list(contenders)
        self.has_rivals = len(contenders) > 1
        self.shuffler = random.Random(f"{self.session.settings.seed} {self.baseline.result.id}")
        self.next_request = 0
        self.launched = 0
        # For the blocks of one launch. Early stopping may extend it.
        self.seconds = self.schedule.seconds

    def run(self) -> None:
        began = self.session.clock()
        alpha = noise.ALPHA
        while self._launch():
            self.launched += 1
            for contender in self.sound:
                contender.record()
                self.session.finish(contender.result)
            if not self._has_time_for_another(self.session.clock() - began):
                break
            if (look := self._settled_at()) is not None:
                self.session.run.comparisons += self._comparisons(look)
                return
        if self.schedule.settled:
            alpha = noise.last_look_alpha(self.launched)
        self.session.run.comparisons += self._comparisons(alpha)

    def _time_left(self) -> float:
        return self.session.left + _SLACK * (self.session.settings.budget or 0)

    def _has_time_for_another(self, spent: float) -> bool:
        if self.launched >= self.schedule.launches or not self.sound:
            return False
        if self.has_rivals and self.schedule.settled and not self._rivals():
            return False
        if self.schedule.settled and self.launched < noise.LEAST_LAUNCHES:
            return True  # Without it there is no answer at all, so it is worth the attempt.
        each = spent / self.launched
        # Only the launches up to the first look may use the slack.
        left = self._time_left() if self.launched < noise.FIRST_LOOK else self.session.left
        return each <= min(left, self.schedule.total_seconds - spent)

    def _settled_at(self) -> float | None:
        """The alpha of the look that is due now, if it settles every comparison."""
        alpha = noise.look_alpha(self.launched)
        if self.schedule.settled is None or alpha is None:
            return None
        comparisons = self._comparisons(alpha)
        for timing in comparisons:
            logger.info("after %d launches: %s", self.launched, timing)
        return alpha if all(map(self.schedule.settled, comparisons)) else None

    def _launch(self) -> bool:
        """Start every worker, time them and end them. False if the budget cut that short."""
        try:
            self._start_workers()
            self._run_rounds()
            self._for_each(self._running(), lambda contender: contender.retire())
        except _OutOfBudget:
            for contender in self.sound:
                del contender.launches[self.launched :]
            return False
        finally:
            for contender in self.sound:
                contender.close()
        return True

    def _for_each(self, contenders: list[Contender], step: Callable[[Contender], None]) -> None:
        """In shuffled order. A contender that fails is recorded so, and the others go on."""
        for contender in self.shuffler.sample(contenders, len(contenders)):
            try:
                step(contender)
            except Failure as failure:
                if failure.code == "out-of-budget" and self.launched:
                    raise _OutOfBudget from None
                contender.close()
                self.sound.remove(contender)
                self.session.finish(contender.result, failure)

    def _running(self) -> list[Contender]:
        return [contender for contender in self.sound if contender.processes]

    def _rivals(self) -> list[Contender]:
        """The contenders that can be compared with the baseline."""
        return self.sound[1:] if self.baseline in self.sound else []

    def _start_workers(self) -> None:
        """Nothing is timed yet, so the workers load side by side."""
        launcher = self.session.launcher
        if not self.schedule.fresh:
            launcher.prepare([contender.variant.knobs for contender in self.sound])
        self._for_each(self.sound, lambda contender: contender.start())
        launcher.settle(self.session.patience)
        self._for_each(self.sound, lambda contender: contender.wait_until_loaded())
        if not self.schedule.replay:
            self._for_each(self.sound, lambda contender: contender.warm_up())

    def _run_rounds(self) -> None:
        """In a round, each contender serves the same block of requests."""
        began, first_request = self.session.clock(), self.next_request
        count = max((contender.least_requests for contender in self.sound), default=1)
        if self.schedule.early_stopping or self.schedule.replay:
            # One call on each busy thread: a contender may turn out a hundred times slower.
            count = min(self.baseline.workload.at_once, self.schedule.requests or count)
        for rounds in itertools.count(1):
            self._run_round(count)
            spent, served = self.session.clock() - began, self.next_request - first_request
            if not self._running() or served == self.schedule.requests:
                return
            if self._has_enough(rounds, spent) or not self._running():
                return
            if spent / rounds > self._time_left():
                if self.launched:  # A few blocks would count as a whole launch.
                    raise _OutOfBudget
                return
            count = self._block_size(served)

    def _run_round(self, count: int) -> None:
        start = self.next_request
        self._for_each(self._running(), lambda contender: contender.run_block(start, count))
        if self.baseline in self._running():
            for rival in self._running()[1:]:
                rival.launches[-1].match_tokens(self.baseline.launches[-1])
        self.next_request += count

    def _block_size(self, served: int) -> int:
        running = self._running()
        totals = [contender.launches[-1].total for contender in running]
        slowest = max(total.seconds / total.requests for total in totals)
        count = min(round(self.baseline.block_seconds / slowest), _MOST_REQUESTS_IN_A_BLOCK)
        count = max(count, *(contender.least_requests for contender in running))
        if self.schedule.requests is not None:
            return min(count, self.schedule.requests - served)
        return count

    def _has_enough(self, rounds: int, spent: float) -> bool:
        look = early_stopping.is_due(rounds) or spent >= self.seconds
        if self.schedule.early_stopping and look:
            timings = self._drop_hopeless(rounds)
            if self.has_rivals and not timings:
                return True
            if early_stopping.is_clear(timings, rounds, self.baseline):
                return True
            patient = early_stopping.deserves_more_time(timings)
            self.seconds = self.schedule.seconds * (early_stopping.PATIENCE if patient else 1)
        # Over several launches the pairs are launches, which then need fewer rounds each.
        least_rounds = MIN_ROUNDS if self.schedule.launches == 1 else MIN_ROUNDS // 2
        return spent >= self.seconds and rounds >= least_rounds

    def _drop_hopeless(self, rounds: int) -> list[Comparison]:
        """Returns the estimates of those that go on."""
        timings = []
        for rival in self._rivals():
            if not rival.processes:
                continue
            pairs = self._pairs(rival)
            ids = self.baseline.result.id, rival.result.id
            timing = stats.estimate(*ids, pairs, rival.info.varying)
            if early_stopping.is_hopeless(timing, rounds, rival):
                self._for_each([rival], lambda contender: contender.retire())
            else:
                timings.append(timing)
        return timings

    def _pairs(self, rival: Contender) -> stats.Pairs:
        """The seconds that the baseline and `rival` took for the same work.

        There is a pair for each launch or, where there was only one, for each block that both ran.
        """
        if len(rival.launches) == 1:
            blocks = zip(self.baseline.launches[0].blocks, rival.launches[0].blocks, strict=False)
        else:
            sides = ([launch.total for launch in side.launches] for side in (self.baseline, rival))
            blocks = zip(*sides, strict=True)
        return [(old.seconds, new.seconds * old.requests / new.requests) for old, new in blocks]

    def _comparisons(self, alpha: float) -> list[Comparison]:
        baseline = self.baseline.result.id
        return [
            stats.compare(baseline, rival.result.id, self._pairs(rival), self.launched, alpha)
            for rival in self._rivals()
        ]
