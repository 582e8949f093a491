"""A change to try, and what is done to it before and after it is timed."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from torchmedic.catalog.knobs import active, get_knob
from torchmedic.engine.processes.process import Failure
from torchmedic.engine.score.precision_search import TooLossy
from torchmedic.engine.search.space import changed, groups, undoing
from torchmedic.engine.search.state import SearchState
from torchmedic.engine.verify.accuracy import AccuracyCheck, AccuracyReport
from torchmedic.records.protocol.load import Build
from torchmedic.records.protocol.measure import ChooseKernels
from torchmedic.records.run import Knobs, Layers, Variant, format_knobs

logger = logging.getLogger(__name__)

# The search checks a candidate on this many probes. Only its winner meets them all.
_QUICK_PROBES = 2
# The share of the search's remaining time that one choice of kernels may take.
_KERNEL_CHOICE_SHARE = 0.1
# The share of it for fitting one variant to the user's score, and the seconds that it always gets.
_SCORING_SHARE, _LEAST_SCORING_TIME = 0.5, 5.0
# Each look at the held-out samples makes the score that passes there a little more optimistic.
MOST_LOOKS = 3


@dataclass(frozen=True)
class Proposal:
    """A change of knobs, with the per-layer hints and exceptions that it brings."""

    change: Knobs
    layers: Layers = field(default_factory=dict)
    # Whether it has been through the accuracy check, on top of some earlier best.
    checked: bool = False

    def __str__(self) -> str:
        return format_knobs(active(self.change))

    def on_top_of(self, variant: Variant) -> Variant:
        return changed(variant, self.change).with_layers(self.layers)


def prepare(state: SearchState, accuracy: AccuracyCheck, proposal: Proposal) -> Proposal | None:
    """A change of layers is checked before it is timed, so a fault is named even if it loses."""
    if proposal.checked or not groups(proposal.change) & {"layers", "storage"}:
        return proposal
    if "runtime" in groups(proposal.change):
        return proposal
    return check(state, accuracy, _with_fastest_kernels(state, proposal))


def _with_fastest_kernels(state: SearchState, proposal: Proposal) -> Proposal:
    session, variant = state.session, proposal.on_top_of(state.best)
    per_layer = {name for name in variant.knobs if get_knob(name).per_layer}
    # Another float type has other kernels.
    affected = per_layer & proposal.change.keys() or "storage" in groups(proposal.change)
    if not per_layer or not affected:
        return proposal
    session.progress.stage("choosing a kernel for each layer")
    seconds = min(_KERNEL_CHOICE_SHARE * state.left(), 4 * state.costs.timing)
    try:
        with session.worker(variant.knobs) as process:
            session.call(process, Build(state.workload))
            hints = session.call(process, ChooseKernels(variant, seconds, state.goal.weighs_memory))
    except Failure as failure:
        note = f"No kernel was chosen layer by layer under {proposal}: {failure.reason}."
        logger.info(note)
        session.run.notes.append(note)
        return proposal
    logger.info("chose kernels for %d layers", len(hints))
    return replace(proposal, layers=hints)


def check(state: SearchState, accuracy: AccuracyCheck, proposal: Proposal) -> Proposal | None:
    """`proposal` as the accuracy check lets it pass, or None.

    The check may leave faulty layers alone, and takes out knobs that have no effect.
    """
    variant = proposal.on_top_of(state.best)
    if not any(get_knob(name).changes_numbers for name in proposal.change):
        return replace(proposal, checked=True)
    state.session.progress.stage(f"checking {proposal}")
    report = accuracy.admit(variant, accuracy.probes[:_QUICK_PROBES])
    if not report.passed:
        reject_unsound(state, proposal.change, report)
        return None
    idle = variant.without(*report.variant.knobs).knobs
    for name, value in idle.items():
        state.reject({name: value}, "no-effect", "finds nothing to act on")
    change = proposal.change | undoing(idle)
    if not active(change):
        return None
    fitted = _fit_to_score(state, change, report.variant)
    return Proposal(change, fitted.layers, checked=True) if fitted else None


def _scoring_time(state: SearchState) -> float:
    assert state.precision_search
    share = _SCORING_SHARE * state.left()
    return max(_LEAST_SCORING_TIME, min(share, state.precision_search.wanted_seconds))


@contextmanager
def _rejecting_low_scores(state: SearchState, change: Knobs) -> Iterator[None]:
    try:
        yield
    except TooLossy as loss:
        state.reject(change, "low-score", str(loss))
    except Failure as failure:
        state.reject(change, "failed", f"it could not be scored: {failure.reason}")


def _fit_to_score(state: SearchState, change: Knobs, variant: Variant) -> Variant | None:
    """`variant` with as many layers in a wider type as the user's score takes."""
    search = state.precision_search
    if search is None or not search.judges(variant):
        return variant
    with _rejecting_low_scores(state, change):
        return search.fit(variant, _scoring_time(state))
    return None


def check_finalist(
    state: SearchState, accuracy: AccuracyCheck, variant: Variant
) -> AccuracyReport | None:
    """On every probe and, if it is lossy, on the held-out samples.

    One that misses the score there gets more layers in a wider type, and another chance.
    """
    search, change = state.precision_search, variant.without(*state.start.knobs).knobs
    for looks_left in reversed(range(MOST_LOOKS)):
        state.session.progress.stage("verifying the best variant on every probe")
        report = accuracy.admit(variant)
        if not report.passed:
            reject_unsound(state, change, report)
            return None
        if search is None or not search.judges(report.variant):
            return report
        wider = None
        with _rejecting_low_scores(state, change):
            search.confirm(report.variant)
            return report
        with _rejecting_low_scores(state, change):
            if looks_left:
                wider = search.widened_further(report.variant, _scoring_time(state))
        if wider is None:
            break
        variant = wider
    return None


def reject_unsound(state: SearchState, change: Knobs, report: AccuracyReport) -> None:
    if report.faults:
        state.reject(change, "inaccurate", report.reason)
    elif report.result.details.get("knob"):
        state.reject(change, "no-effect", report.reason)
    else:
        state.reject(change, "failed", report.reason)
