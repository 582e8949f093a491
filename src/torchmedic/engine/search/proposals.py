"""A change to try, and what is done to it before and after it is timed."""

import logging
from dataclasses import dataclass, field, replace

from torchmedic.catalog.knobs import active, get_knob
from torchmedic.core.protocol.load import Build
from torchmedic.core.protocol.measure import ChooseKernels
from torchmedic.core.records import Knobs, Layers, Variant, format_knobs
from torchmedic.engine.processes.process import Failure
from torchmedic.engine.search.space import changed, groups, undoing
from torchmedic.engine.search.state import SearchState
from torchmedic.engine.verify.accuracy import AccuracyCheck, AccuracyReport

logger = logging.getLogger(__name__)

# The search checks a candidate on this many probes. Only its winner meets them all.
_QUICK_PROBES = 2
# The share of the search's remaining time that one choice of kernels may take.
_KERNEL_CHOICE_SHARE = 0.1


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
    passed = Proposal(proposal.change | undoing(idle), report.variant.layers, checked=True)
    return passed if active(passed.change) else None


def reject_unsound(state: SearchState, change: Knobs, report: AccuracyReport) -> None:
    if report.faults:
        state.reject(change, "inaccurate", report.reason)
    elif report.result.details.get("knob"):
        state.reject(change, "no-effect", report.reason)
    else:
        state.reject(change, "failed", report.reason)
