"""The accuracy check and the user's score, which a variant must pass before the search takes it."""

from torchmedic.catalog.knobs import get_knob
from torchmedic.engine.processes.process import Failure
from torchmedic.engine.score.precision_search import TooLossy
from torchmedic.engine.search.state import SearchState
from torchmedic.engine.verify.accuracy import AccuracyCheck, AccuracyReport
from torchmedic.records.run import Knobs, Variant, format_knobs

# The search checks a candidate on this many probes. Only its winner meets them all.
_QUICK_PROBES = 2
# The share of the search's remaining time for fitting one variant to the user's score, and the
# seconds that it always gets.
_SCORING_SHARE, _LEAST_SCORING_TIME = 0.5, 5.0
# Each look at the held-out samples makes the score that passes there a little more optimistic.
MOST_LOOKS = 3


def admit(
    state: SearchState, accuracy: AccuracyCheck, change: Knobs, variant: Variant
) -> Variant | None:
    """`variant`, with faulty layers left alone and as many in a wider type as the score takes."""
    if not any(get_knob(name).changes_numbers for name in change):
        return variant
    state.session.progress.stage(f"checking {format_knobs(change)}")
    report, scores = accuracy.admit(variant, accuracy.probes[:_QUICK_PROBES]), state.scores
    if not report.passed:
        _reject_unsound(state, change, report)
        return None
    if scores is None or not scores.judges(report.variant):
        return report.variant
    try:
        return scores.fit(report.variant, _scoring_time(state))
    except (TooLossy, Failure) as error:
        _reject_unscored(state, change, error)
        return None


def admit_finalist(
    state: SearchState, accuracy: AccuracyCheck, variant: Variant
) -> AccuracyReport | None:
    """On every probe and, if it is lossy, on the held-out samples.

    One that misses the score there gets more layers in a wider type, and another chance.
    """
    scores, change = state.scores, variant.without(*state.start.knobs).knobs
    for look in range(MOST_LOOKS):
        try:
            if look and scores:
                if not (wider := scores.widened_further(variant, _scoring_time(state))):
                    break
                variant = wider
            state.session.progress.stage("verifying the best variant on every probe")
            report = accuracy.admit(variant)
            if not report.passed:
                _reject_unsound(state, change, report)
                break
            if scores and scores.judges(variant := report.variant):
                scores.confirm(variant)
            return report
        except (TooLossy, Failure) as error:
            _reject_unscored(state, change, error)
    return None


def _scoring_time(state: SearchState) -> float:
    assert state.scores
    share = _SCORING_SHARE * state.left()
    return max(_LEAST_SCORING_TIME, min(share, state.scores.wanted_seconds))


def _reject_unscored(state: SearchState, change: Knobs, error: TooLossy | Failure) -> None:
    if isinstance(error, Failure):
        state.reject(change, "failed", f"it could not be scored: {error.reason}")
    else:
        state.reject(change, "low-score", str(error))


def _reject_unsound(state: SearchState, change: Knobs, report: AccuracyReport) -> None:
    if report.faults:
        state.reject(change, "inaccurate", report.reason)
    else:
        state.reject_failed(change, report.result)
