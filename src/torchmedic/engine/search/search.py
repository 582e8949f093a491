"""The doctor's search: it starts from the defaults of `run`, and adds each change that pays."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torchmedic.catalog.knobs import active, get_knob
from torchmedic.engine.processes.process import Failure
from torchmedic.engine.score.exceptions import ladder
from torchmedic.engine.score.precision_search import TooLossy
from torchmedic.engine.search.budget import LATER_SETUPS
from torchmedic.engine.search.space import SearchSpace, changed, compatible, setup_time
from torchmedic.engine.search.state import SearchState, Step
from torchmedic.engine.verify.accuracy import AccuracyCheck, AccuracyReport
from torchmedic.records import noise
from torchmedic.records.run import Knobs, Variant, format_knobs

logger = logging.getLogger(__name__)

# The most candidates in one benchmark. More would set their blocks too far apart in time.
_BATCH = 5
# The most of a short budget that is kept for what the user has allowed.
_PERMITTED_SHARE = 0.65
# The search checks a candidate on this many probes. Only its winner meets them all.
_QUICK_PROBES = 2
# The share of the search's remaining time for fitting one variant to the user's score, and the
# seconds that it always gets.
_SCORING_SHARE, _LEAST_SCORING_TIME = 0.5, 5.0
# Each look at the held-out samples makes the score that passes there a little more optimistic.
_MOST_LOOKS = 3


@dataclass(frozen=True)
class _Candidate:
    change: Knobs
    variant: Variant
    # From the variant that was the best when it was measured.
    step: Step


class Search:
    def __init__(self, state: SearchState, space: SearchSpace, accuracy: AccuracyCheck) -> None:
        self.state, self.space, self.accuracy = state, space, accuracy
        # The best variant that needs no permission.
        self.best_exact = state.best
        # Those that looked faster once, though not clearly. One in ten does so by luck.
        self._promising: list[Knobs] = []

    def run(self) -> None:
        """The exact search is finished first, so a permission can only add to its result."""
        state, permitted = self.state, self.space.permitted()
        for change in self.space.defaults():
            self._start_from(change)
        # What can be fitted to a score layer by layer gains the most, so it goes first.
        permitted.sort(key=lambda change: not ladder(change))
        reserve = state.costs.searching(permitted)
        reserve += state.scores.wanted_seconds if state.scores else 0
        reserve = min(reserve, _PERMITTED_SHARE * max(0, state.left()))
        state.deadline -= reserve
        self._try(self.space.exact(thorough=state.costs.budget_given))
        self.best_exact = state.best
        state.deadline = max(state.deadline, state.session.clock()) + reserve
        self._try(permitted, surely_one=True)

    def _start_from(self, defaults: Knobs) -> None:
        """They stay unless they are seen to do harm, since `run` would have them anyway."""
        state = self.state
        if not (variant := self._admit(defaults, changed(state.best, defaults))):
            return
        step = None
        if state.left() > state.cost({}) + state.cost(defaults):
            state.session.progress.stage("timing the defaults of run")
            best, [result] = state.measure([variant])
            step = state.step(best, result)
        if step and state.goal.objects_to(step.old, step.new, step.timing):
            self._reject_loser(_Candidate(defaults, variant, step))
        else:
            state.move_to(variant, defaults, step)

    def _try(self, changes: list[Knobs], surely_one: bool = False) -> None:
        """With `surely_one`, the first is worth a shorter confirmation."""
        queue = list(changes)
        while batch := self._take(queue, surely_one):
            queue[:0], surely_one = self._measure(batch), False
        for change in map(active, queue):
            if not self.state.was_rejected(change):
                logger.info("no time is left to try %s", format_knobs(change))
                self.state.untried.append(change)

    def _take(self, queue: list[Knobs], surely_one: bool) -> list[tuple[Knobs, Variant]]:
        """What one benchmark has the time and the memory for."""
        state = self.state
        most = min(_BATCH, max(1, state.session.settings.kill_memory // max(1, state.info.rss) - 1))
        batch: list[tuple[Knobs, Variant]] = []
        for change in list(queue):
            changes = [{}, *(each for each, _ in batch), change]
            seconds = sum(map(state.cost, changes)) + LATER_SETUPS * max(map(setup_time, changes))
            spare = state.session.left - state.costs.confirmation(launches=noise.LEAST_LAUNCHES)
            is_owed = surely_one and not batch and (seconds < spare or not setup_time(change))
            if len(batch) == most or not (is_owed or seconds < state.left()):
                continue
            queue.remove(change)
            variant: Variant | None = changed(state.best, change)
            # The layers that must be wider decide how fast it is.
            if variant and state.scores and state.scores.judges(variant):
                variant = self._admit(change, variant)
            if variant and variant != state.best:
                batch.append((change, variant))
        return batch

    def _measure(self, batch: list[tuple[Knobs, Variant]]) -> list[Knobs]:
        """Accept the best candidate that wins. Returns the changes to measure again."""
        state = self.state
        names = ", ".join(format_knobs(active(change)) for change, _ in batch)
        state.session.progress.stage(f"trying {names}")
        best, results = state.measure([variant for _, variant in batch])
        winners, again = [], []
        for (change, variant), result in zip(batch, results, strict=True):
            if (step := state.step(best, result)) is None:
                state.reject_failed(change, best if result.status == "ok" else result)
                continue
            is_clear = step.timing.verdict == "faster"
            is_likely = noise.likely_faster(step.timing)
            if state.improves(step, is_clear or (is_likely and change in self._promising)):
                winners.append(_Candidate(change, variant, step))
                continue
            self._reject_loser(_Candidate(change, variant, step))
            if state.improves(step, is_likely):
                self._promising.append(change)
                again.append(change)
        while winners:
            winners.remove(winner := self._preferred(winners))
            if passed := self._admit(winner.change, winner.variant):
                state.move_to(passed, winner.change, winner.step)
                again = [change for change in again if _can_join(change, winner.change)]
                return self._beside(winner, winners) + again
        return again

    def _reject_loser(self, loser: _Candidate) -> None:
        state, change, timing = self.state, loser.change, loser.step.timing
        if not state.goal.fits(loser.step.new):
            state.reject(change, "over-limit", state.goal.breach(loser.step.new), timing)
        elif noise.likely_faster(timing) and not state.improves(loser.step, faster=True):
            state.reject(change, "more-memory", "needs more memory", timing)
        elif noise.may_be_faster(timing):
            state.reject(change, "inconclusive", "its gain could not be told from noise", timing)
        elif timing.verdict == "slower" or timing.speedup < 1 / noise.BEYOND_LUCK:
            state.reject(change, "slower", f"slower ({timing.speedup:.2f}x)", timing)
        else:
            state.reject(change, "no-gain", "no measurable gain", timing)

    def _preferred(self, winners: list[_Candidate]) -> _Candidate:
        """The simplest, unless another is likely better. Of equally simple ones, the first."""
        preferred, *others = sorted(winners, key=lambda w: self.space.complexity(w.variant))
        for other in others:
            step = self.state.step(preferred.step.new, other.step.new)
            faster = step is not None and noise.likely_faster(step.timing)
            if step and self.state.improves(step, faster, preferred.step.timing.speedup):
                preferred = other
        return preferred

    def _beside(self, winner: _Candidate, others: list[_Candidate]) -> list[Knobs]:
        """The other winners that may add to this one."""
        for other in others:
            if not _can_join(other.change, winner.change):
                reason = f"{format_knobs(active(winner.change))} gave as much or more"
                self.state.reject(other.change, "outdone", reason, other.step.timing)
                self.state.history.insert(-1, other.variant)
        return [other.change for other in others if _can_join(other.change, winner.change)]

    def _admit(self, change: Knobs, variant: Variant) -> Variant | None:
        """`variant`, with faulty layers left alone and as many wider as the score takes."""
        if not any(get_knob(name).changes_numbers for name in change):
            return variant
        self.state.session.progress.stage(f"checking {format_knobs(change)}")
        report = self.accuracy.admit(variant, self.accuracy.probes[:_QUICK_PROBES])
        scores = self.state.scores
        if not report.passed:
            self._reject_unsound(change, report)
            return None
        if scores is None or not scores.judges(report.variant):
            return report.variant
        try:
            return scores.fit(report.variant, self._scoring_time())
        except (TooLossy, Failure) as error:
            self._reject_unscored(change, error)
            return None

    def _admit_finalist(self, variant: Variant) -> AccuracyReport | None:
        """On every probe and, if it is lossy, on the held-out samples.

        One that misses the score there gets more layers in a wider type, and another chance.
        """
        scores, change = self.state.scores, variant.without(*self.state.start.knobs).knobs
        for look in range(_MOST_LOOKS):
            try:
                if look and scores:
                    if not (wider := scores.widened_further(variant, self._scoring_time())):
                        break
                    variant = wider
                self.state.session.progress.stage("verifying the best variant on every probe")
                report = self.accuracy.admit(variant)
                if not report.passed:
                    self._reject_unsound(change, report)
                    break
                if scores and scores.judges(variant := report.variant):
                    scores.confirm(variant)
                return report
            except (TooLossy, Failure) as error:
                self._reject_unscored(change, error)
        return None

    def _scoring_time(self) -> float:
        assert self.state.scores
        share = _SCORING_SHARE * self.state.left()
        return max(_LEAST_SCORING_TIME, min(share, self.state.scores.wanted_seconds))

    def _reject_unscored(self, change: Knobs, error: TooLossy | Failure) -> None:
        if isinstance(error, Failure):
            self.state.reject(change, "failed", f"it could not be scored: {error.reason}")
        else:
            self.state.reject(change, "low-score", str(error))

    def _reject_unsound(self, change: Knobs, report: AccuracyReport) -> None:
        if report.faults:
            self.state.reject(change, "inaccurate", report.reason)
        else:
            self.state.reject_failed(change, report.result)

    def finalists(self) -> Iterator[AccuracyReport]:
        """The best variant and then the next best, as each passes on every probe."""
        state = self.state
        for variant in reversed(state.history):
            is_baseline = variant.knobs == state.session.settings.fixed_knobs
            if not is_baseline and (report := self._admit_finalist(variant)):
                yield report

    def price_forbidden(self, recipe: Variant, seconds: float) -> list[dict[str, Any]]:
        """Time what the user has not allowed on top of `recipe`, to say what it would give."""
        state = self.state
        state.history, state.deadline = [recipe], state.session.clock() + seconds
        changes: list[Knobs] = []
        for change in self.space.forbidden()[:_BATCH]:
            if sum(map(state.cost, [{}, *changes, change])) < seconds:
                changes.append(change)
        if not changes:
            return []
        state.session.progress.stage("timing what --allow would add")
        best, results = state.measure([changed(recipe, change) for change in changes])
        gains = []
        for change, result in zip(changes, results, strict=True):
            step = state.step(best, result)
            if step and state.improves(step, step.timing.verdict == "faster"):
                needed = sorted(self.space.permissions(change) - self.space.allow)
                gains.append({"knobs": change, "allow": needed} | step.figures())
        return gains


def _can_join(change: Knobs, taken: Knobs) -> bool:
    return not change.keys() & taken.keys() and compatible(taken, change) == taken
