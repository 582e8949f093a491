"""What the doctor does on one machine: check, diagnose, search, confirm, and write the recipe."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from torchmedic.catalog.knobs import needing
from torchmedic.catalog.recipe import Recipe
from torchmedic.commands.outputs import write_recipe
from torchmedic.core.errors import TorchmedicError
from torchmedic.engine.diagnosis import Diagnosis
from torchmedic.engine.doctor_scores import plan_scores
from torchmedic.engine.score.exceptions import exceptions_of, with_exceptions
from torchmedic.engine.score.scorer import fingerprint
from torchmedic.engine.search.budget import LATER_SETUPS, USUAL_BUDGET, Costs
from torchmedic.engine.search.confirmation import (
    Confirmation,
    confirm,
    is_open,
    make_recipe,
    objection,
    record_inconclusive,
)
from torchmedic.engine.search.search import Search
from torchmedic.engine.search.serving import Service
from torchmedic.engine.search.space import SearchSpace, setup_time
from torchmedic.engine.search.state import SearchState
from torchmedic.engine.session import Session
from torchmedic.engine.thread_growth import measure_thread_growth, thread_growth_time
from torchmedic.engine.verify.accuracy import AccuracyCheck, AccuracyReport
from torchmedic.engine.verify.bypass import check_baseline
from torchmedic.engine.verify.probes import make_probes
from torchmedic.records import noise
from torchmedic.records.goal import Goal
from torchmedic.records.run import Knobs, Variant, format_knobs
from torchmedic.records.scores import MinScore, is_default_tolerance
from torchmedic.workloads.workload import Workload

logger = logging.getLogger(__name__)

# Shares of the budget: for the reference outputs, and for timing what the user has not allowed.
_REFERENCE_SHARE = 1 / 12
_PRICING_SHARE = 0.15
# The most of the budget that is kept for comparing the precisions side by side.
_TRADE_SHARE = 0.15
# The confirmation starts fresh workers if that takes no more of the remaining time than this.
_CONFIRMATION_SHARE = 0.4
# A runtime that takes longer to set up is tried only where --budget gives the time for it.
_LONG_SETUP = 10


@dataclass(frozen=True)
class DoctorOptions:
    goal: Goal
    allow: Collection[str]
    tolerance: float
    recipe: Path
    # Set where workers are to be run side by side.
    workers: int | None = None
    trace: Path | None = None
    # Set where it judges lossy variants, in place of the tolerance.
    min_score: MinScore | None = None
    # The settings of the process, where another model of the program has chosen them.
    process_knobs: Knobs | None = None
    # Its share of the usual budget, where a program has several models.
    share: float = 1.0


def tune(session: Session, workload: Workload, options: DoctorOptions) -> None:
    goal, summary = options.goal, session.run.summary
    summary |= {"target": workload.name, "recipe": str(options.recipe)}
    summary |= {"goal": goal.name, "allow": sorted(options.allow)}
    summary |= {"max_memory": goal.max_memory, "max_latency": goal.max_latency}
    _Tuning(session, workload, options).run()


class _Tuning:
    def __init__(self, session: Session, workload: Workload, options: DoctorOptions) -> None:
        self.session, self.workload, self.options = session, workload, options
        self.summary = session.run.summary
        info = session.describe(workload)
        self.summary |= {"inputs": info.inputs, "threads": info.threads}
        if workload.callers > 1:
            self.summary |= {"callers": workload.callers, "at_once": workload.at_once}
        if workload.train:
            self.summary["train"] = True
        self.baseline = Variant(session.settings.fixed_knobs, info.layers)
        self.costs = Costs(session, info, options.goal)
        self.service = Service(self.costs, workload, options.workers) if options.workers else None
        space = SearchSpace(info, self.baseline.knobs, options.allow)
        self.scores = None
        if options.min_score or is_default_tolerance(options.tolerance):
            self.scores = plan_scores(self.costs, workload, space.lossy(), options.min_score)
        # Training changes the weights, so its recipe is not bound to them.
        binds_weights = space.lossy() and not workload.train
        self.fingerprint = fingerprint(session, workload) if binds_weights else None
        if not self.costs.budget_given:
            self.costs.choose_budget(options.share * USUAL_BUDGET, self._further_time(space))
        self.budget = session.settings.budget or 0
        least = (self.service or self.costs).least_budget()
        self.diagnosis = Diagnosis(session, workload, info)
        self.diagnosis.observe("before", self.baseline)
        self.diagnosis.judge()
        # A budget that is too small for more has still given the findings.
        self.costs.require_time(least)
        probes = make_probes(session, workload, info, _REFERENCE_SHARE * self.budget)
        self.accuracy = AccuracyCheck(session, workload, info, probes, options.tolerance)
        self.accuracy.grad = workload.train
        self.accuracy.keeps_text = "lossy" not in options.allow
        if self.scores and options.min_score:
            self.accuracy.scorer = self.scores.scorer
        # Whether the model as it is gives wrong results, and the search starts from a cure.
        self.cured = False
        # What keeps the calling threads from growing memory. The search starts from it too.
        self.thread_cure: Knobs = {}

    def _further_time(self, space: SearchSpace) -> float:
        """For what the user has asked beyond the usual."""
        costs = self.costs
        changes = [change for change in space.permitted() if setup_time(change) < _LONG_SETUP]
        seconds = costs.searching(changes) + LATER_SETUPS * max(map(setup_time, [{}, *changes]))
        seconds += thread_growth_time(self.session, costs.info)
        seconds += costs.searching(space.exact(False)) if costs.goal.weighs_memory else 0
        seconds += self.scores.wanted_seconds if self.scores else 0
        if self.service:
            seconds += self.service.reserve + costs.confirmation(fresh=True)
        return seconds

    def run(self) -> None:
        if self.options.process_knobs is None:
            self.thread_cure = measure_thread_growth(
                self.session, self.workload, self.costs.info, self.baseline
            )
        search = self._search() if self.accuracy.probes else None
        self.summary["outcome"] = "nothing" if search else "unverifiable"
        confirmed, winner = self._confirm(search)
        if winner:
            cures = self.cured or winner.changes_answers
            self.summary["outcome"] = "cured" if cures else "improved"
            if not cures and is_open(self.options.goal, confirmed):
                knobs = self.session.own_knobs(winner.variant)
                record_inconclusive(self.costs, knobs, confirmed)
        recipe = make_recipe(self.costs, confirmed, winner)
        logger.info("outcome: %s, %s", self.summary["outcome"], format_knobs(recipe.variant.knobs))
        held = winner.variant if winner else self.baseline
        if search:
            self._summarise(search, held)
        write_recipe(self.session, self._with_evidence_of_loss(recipe, held), self.options.recipe)
        if winner:
            self.diagnosis.observe("after", winner.variant)
        if search and self.scores:
            is_lossy = self.accuracy.is_lossy(held.knobs)
            self.scores.measure_trade(self.baseline, search.best_exact if is_lossy else held, held)
        if search:
            seconds = min(self.session.left, _PRICING_SHARE * self.budget)
            self.summary["also"] = search.price_forbidden(held, seconds)
        self.diagnosis.conclude()
        if self.options.trace:
            self.diagnosis.write_trace(self.options.trace)

    def _with_evidence_of_loss(self, recipe: Recipe, held: Variant) -> Recipe:
        """A lossy recipe says what it scored, and which weights that holds for."""
        verified = recipe.verified | (self.scores.record(held) if self.scores else {})
        if self.fingerprint and needing(held.knobs, self.costs.info, ["lossy"]):
            verified["weights"] = self.fingerprint
        variant = with_exceptions(recipe.variant, exceptions_of(recipe.variant))
        return replace(recipe, variant=variant, verified=verified)

    @property
    def _time_after_confirmation(self) -> float:
        trade = min(self.scores.trade_time, _TRADE_SHARE * self.budget) if self.scores else 0
        return self.diagnosis.reserve + trade

    def _search(self) -> Search:
        session, costs = self.session, self.costs
        start = check_baseline(self.accuracy, self.baseline)
        self.cured = start != self.baseline
        start = start.plus(self.options.process_knobs or self.thread_cure)
        reserve = self.accuracy.cost() + costs.fork + self._time_after_confirmation
        reserve += self.scores.finalist_time if self.scores else 0
        if self.service:
            start = start.plus(self.service.search_knobs)
            reserve += self.service.reserve
        in_full = costs.confirmation(fresh=True)
        is_affordable = self.service or in_full < _CONFIRMATION_SHARE * session.left
        reserve += in_full if is_affordable else costs.confirmation()
        logger.info("the search has %.0f s; %.0f s are kept", session.left - reserve, reserve)
        state = SearchState(costs, self.workload, start, session.clock() + session.left - reserve)
        state.scores = self.scores.search if self.scores else None
        self.summary["rejected"] = state.rejected
        space = SearchSpace(costs.info, start.knobs, self.options.allow)
        space.process_settled = self.options.process_knobs is not None
        space.hints = self.diagnosis.hints()
        search = Search(state, space, self.accuracy)
        search.run()
        return search

    def _finalists(self, search: Search | None) -> Iterator[AccuracyReport]:
        if search is None:
            return
        if self.service is None:
            yield from search.finalists()
        elif best := self.service.choose(
            self.accuracy, self.baseline, next(search.finalists(), None)
        ):
            yield best

    def _confirm(self, search: Search | None) -> tuple[Confirmation, AccuracyReport | None]:
        """The first finalist that new processes bear out, if any, and the figures to report."""
        confirmed, least = None, self.costs.confirmation(noise.LEAST_LAUNCHES)
        for finalist in self._finalists(search):
            cures = self.cured or finalist.changes_answers
            knobs = self.session.own_knobs(finalist.variant)
            # What the process runs under anyway is reported, whether or not this model gains.
            decided = cures or knobs == self.options.process_knobs
            confirmed = self._measure([self.baseline, finalist.variant], decided)
            refusal = objection(self.options.goal, knobs, confirmed, decided)
            if refusal is None:
                return confirmed, finalist
            logger.info("rejected %s: %s", format_knobs(knobs), refusal["reason"])
            rejected = self.summary["rejected"]
            rejected[:] = [refusal, *(entry for entry in rejected if entry["knobs"] != knobs)]
            if refusal["reason_code"] == "inconclusive":
                record_inconclusive(self.costs, knobs, confirmed)
            # What the search put below a variant that gains nothing will gain nothing either.
            no_gain = refusal["reason_code"] in ("inconclusive", "not-confirmed")
            slower = confirmed.timing is not None and confirmed.timing.verdict == "slower"
            if no_gain and not slower:
                break
            if self.costs.budget_given and self.session.left < least:
                break
        if confirmed is None or confirmed.before.stage != "confirm":
            confirmed = self._measure([self.baseline])
        return confirmed, None

    def _measure(self, variants: list[Variant], decided: bool = False) -> Confirmation:
        workers = (self.service.workers, self.service.chosen) if self.service else ()
        reserve = self._time_after_confirmation
        confirmed = confirm(self.costs, self.workload, variants, reserve, workers, decided)
        before = confirmed.before
        if before.status != "ok":
            hints = {"out-of-budget": "give a larger --budget"}
            hints["out-of-memory"] = "give a larger --kill-memory, or fewer --requests"
            raise TorchmedicError(
                f"{self.workload.name} could not be measured as it is: {before.reason}",
                hints.get(before.reason_code or ""),
                before.details.get("trace"),
            )
        return confirmed

    def _summarise(self, search: Search, held: Variant) -> None:
        """Only what is true of the variant that the recipe holds."""
        state = search.state
        state.rejected[:] = [
            entry for entry in state.rejected if not entry["knobs"].items() <= held.knobs.items()
        ]
        self.summary["contributions"] = [c for c in state.contributions if c["knob"] in held.knobs]
        self.summary["untried"] = [
            change
            for change in state.untried
            if not state.was_rejected(change) and not change.items() <= held.knobs.items()
        ]
