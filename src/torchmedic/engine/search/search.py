"""The doctor's search: propose changes, measure them, accept the best, and ablate."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torchmedic.catalog.knobs import active
from torchmedic.engine.score.exceptions import ladder
from torchmedic.engine.search import proposals
from torchmedic.engine.search.ablation import ablate, ablation_time
from torchmedic.engine.search.budget import LATER_SETUPS
from torchmedic.engine.search.proposals import Proposal
from torchmedic.engine.search.space import SearchSpace, changed, compatible, setup_time
from torchmedic.engine.search.state import SearchState, Step
from torchmedic.engine.verify.accuracy import AccuracyCheck, AccuracyReport
from torchmedic.records import noise
from torchmedic.records.run import Knobs, Result, Variant, format_knobs

logger = logging.getLogger(__name__)

# The most candidates in one benchmark. More would set their blocks too far apart in time.
_BATCH = 5
# The most of a short budget that is kept for what the user has allowed.
_PERMITTED_SHARE = 0.4
# The same where a lossy variant must also be fitted to the user's score.
_SCORED_SHARE = 0.65
# The rounds of ablation that go before an unlikely change, where there is no time for both.
_ABLATIONS = 3


@dataclass(frozen=True)
class _Candidate:
    proposal: Proposal
    variant: Variant
    # From the variant that was the best when it was measured.
    step: Step


class Search:
    def __init__(self, state: SearchState, space: SearchSpace, accuracy: AccuracyCheck) -> None:
        self.state, self.space, self.accuracy = state, space, accuracy
        self.untried: list[Knobs] = []
        # The best variant that needs no permission.
        self.best_exact = state.best
        # In this part of the search: the exact one, or that of what the user has allowed.
        self._has_measured = False
        # The variants to fall back to if the best is refused, the next best first.
        self._runners_up: list[Variant] = []
        # Those that looked faster, though by too little to tell from noise.
        self._open: list[_Candidate] = []

    def run(self) -> None:
        """The exact search is finished first, so a permission can only add to its result."""
        state, permitted = self.state, self.space.permitted()
        reserve = 0.0
        if permitted:
            reserve = min(state.costs.searching([{}, *permitted]), _PERMITTED_SHARE * state.left())
        if permitted and state.precision_search:
            # What can be fitted to the score layer by layer gains the most, so it goes first.
            permitted.sort(key=lambda change: not ladder(change))
            scoring = reserve + state.precision_search.wanted_seconds
            reserve = min(scoring, _SCORED_SHARE * state.left())
        state.deadline -= reserve
        # In training the allocator is the likeliest gain, and needs no check of gradients.
        # Otherwise the layers go first under any goal, since they decide what is allocated.
        for stage in self.space.likely_stages(memory_first=state.info.train):
            self._try(stage, ablations=1)
        self._try(self.space.exact(), ablations=_ABLATIONS)
        ablate(state)
        self.best_exact = state.best
        state.deadline = max(state.deadline, state.session.clock()) + reserve
        self._has_measured = False
        self._try(permitted)
        ablate(state)

    def _try(self, changes: list[Knobs], ablations: int = 0) -> None:
        """Keeps the time for that many rounds of ablation."""
        state = self.state
        queue = [Proposal(change) for change in changes if not state.was_rejected(change)]
        while batch := self._propose(queue, ablations * ablation_time(state, len(state.chosen()))):
            queue[:0] = self._accept_best(*self._measure(batch))
        for change in (active(proposal.change) for proposal in queue):
            if change not in self.untried:
                logger.info("no time is left to try %s", format_knobs(change))
                self.untried.append(change)

    def _propose(self, queue: list[Proposal], reserve: float) -> list[Proposal]:
        """Take from `queue` what one benchmark has the time and the memory for."""
        state = self.state
        most = min(_BATCH, max(1, state.session.settings.kill_memory // max(1, state.info.rss) - 1))
        batch: list[Proposal] = []
        for proposal in list(queue):
            if proposal.on_top_of(state.best).knobs == state.best.knobs:
                queue.remove(proposal)
            elif len(batch) < most and self._has_time_for([*batch, proposal], reserve):
                queue.remove(proposal)
                if prepared := proposals.prepare(state, self.accuracy, proposal):
                    batch.append(prepared)
        return batch

    def _has_time_for(self, batch: list[Proposal], reserve: float) -> bool:
        state = self.state
        measuring = state.cost({}) + sum(state.cost(proposal.change) for proposal in batch)
        if_one_wins = LATER_SETUPS * max(setup_time(proposal.change) for proposal in batch)
        if measuring + if_one_wins + reserve < state.left():
            return True
        # The likeliest winner, and the first thing that the user has allowed, are worth a shorter
        # confirmation.
        if len(batch) > 1 or self._has_measured:
            return False
        spare = state.session.left - state.costs.confirmation(in_full=False)
        return measuring + if_one_wins < spare or not (if_one_wins or state.chosen())

    def _measure(self, batch: list[Proposal]) -> tuple[list[_Candidate], list[Proposal]]:
        """The candidates that beat the best so far, and repaired ones to be measured again."""
        state = self.state
        state.session.progress.stage(f"trying {', '.join(map(str, batch))}")
        variants = [proposal.on_top_of(state.best) for proposal in batch]
        best, results = state.measure(variants)
        self._has_measured = True
        winners, repaired = [], []
        for proposal, variant, result in zip(batch, variants, results, strict=True):
            step = state.step(best, result)
            if step is None:
                repaired += self._repair(proposal, best, result)
            elif state.improves(step, noise.likely_faster, state.speedup):
                logger.info("%s beats the best so far: %s", proposal, step.timing)
                winners.append(_Candidate(proposal, variant, step))
            else:
                self._reject_loser(_Candidate(proposal, variant, step))
        return winners, repaired

    def _repair(self, proposal: Proposal, best: Result, result: Result) -> list[Proposal]:
        """A rewrite that failed may run with the layer at fault left alone."""
        state = self.state
        if "out-of-budget" in (best.reason_code, result.reason_code):
            self.untried.append(active(proposal.change))
            return []
        if result.status == "ok" or proposal.checked or not active(proposal.change, process=False):
            reason = result.reason or f"the best so far {best.reason}"
            state.reject(proposal.change, "failed", reason)
            return []
        passed = proposals.check(state, self.accuracy, proposal)
        if passed and passed.on_top_of(state.best) == proposal.on_top_of(state.best):
            state.reject(proposal.change, "failed", result.reason or "")
            return []
        return [passed] if passed else []

    def _reject_loser(self, loser: _Candidate) -> None:
        state, change, timing = self.state, loser.proposal.change, loser.step.timing
        if not state.goal.fits(loser.step.new):
            state.reject(change, "over-limit", state.goal.breach(loser.step.new), timing)
        elif noise.likely_faster(timing):
            state.reject(change, "more-memory", "needs more memory", timing)
        elif noise.may_be_faster(timing):
            state.reject(change, "inconclusive", "its gain could not be told from noise", timing)
            self._open.append(loser)
        elif timing.verdict == "slower" or timing.speedup < 1 / noise.BEYOND_LUCK:
            state.reject(change, "slower", f"slower ({timing.speedup:.2f}x)", timing)
        else:
            state.reject(change, "no-gain", "no measurable gain", timing)

    def _preferred(self, winners: list[_Candidate]) -> _Candidate:
        """The simplest, unless another is likely better. Of equally simple ones, the first."""
        state = self.state
        preferred, *others = sorted(winners, key=lambda w: self.space.complexity(w.variant))
        for other in others:
            step = state.step(preferred.step.new, other.step.new)
            headroom = state.speedup * preferred.step.timing.speedup
            if step and state.improves(step, noise.likely_faster, headroom):
                preferred = other
        return preferred

    def _accept_best(self, winners: list[_Candidate], again: list[Proposal]) -> list[Proposal]:
        """Accept the best winner that passes the accuracy check. Returns what to measure again."""
        state = self.state
        while winners:
            winner = self._preferred(winners)
            winners.remove(winner)
            passed = proposals.check(state, self.accuracy, winner.proposal)
            if passed and passed.on_top_of(state.best) == winner.variant:
                return again + self._accept(winner, winners)
            if passed:
                logger.info("%s passes only with exceptions, so it is measured again", passed)
                again.append(passed)
                if ladder(passed.change):  # Its fit took long, and is lost unless it is timed.
                    self._has_measured = False
        return again

    def _accept(self, winner: _Candidate, others: list[_Candidate]) -> list[Proposal]:
        """Returns the other winners that may add to this one."""
        logger.info("accepted %s", winner.proposal)
        taken = winner.proposal.change
        rivals = [
            other
            for other in others
            if other.proposal.change.keys() & taken.keys()
            or compatible(taken, other.proposal.change) != taken
        ]
        rivals.sort(key=lambda rival: -rival.step.timing.speedup)
        for rival in rivals:
            reason = f"{winner.proposal} gave as much or more"
            self.state.reject(rival.proposal.change, "outdone", reason, rival.step.timing)
        self._runners_up[:0] = [*(rival.variant for rival in rivals), self.state.best]
        self.state.move_to(winner.variant, winner.step.timing.speedup)
        return [other.proposal for other in others if other not in rivals]

    def finalists(self) -> Iterator[AccuracyReport]:
        """The best variant and then the next best, as each passes on every probe.

        Where nothing won, the likeliest of the open candidates is left to the confirmation.
        """
        state = self.state
        redundant = [
            name
            for entry in state.rejected
            if entry["reason_code"] == "redundant"
            for name in entry["knobs"]
        ]
        variants = [state.best]
        for variant in self._runners_up:
            if (lean := variant.without(*redundant)) not in variants:
                variants.append(lean)
        if not state.chosen() and self._open:
            variants.insert(0, max(self._open, key=lambda c: c.step.timing.speedup).variant)
        for variant in variants:
            if variant.knobs == state.session.settings.fixed_knobs:
                continue
            if report := proposals.check_finalist(state, self.accuracy, variant):
                yield report

    def price_forbidden(self, recipe: Variant, seconds: float) -> list[dict[str, Any]]:
        """Time what the user has not allowed on top of `recipe`, to say what it would give."""
        state = self.state
        state.best, state.deadline = recipe, state.session.clock() + seconds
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
            if step and state.improves(step, lambda t: t.verdict == "faster", state.speedup):
                needed = sorted(self.space.permissions(change) - self.space.allow)
                gains.append({"knobs": change, "allow": needed} | step.figures())
        return gains
