"""`check` of a lossy variant: its score on all the real calls, against the user's minimum."""

from dataclasses import asdict

from torchmedic.core.errors import TorchmedicError
from torchmedic.engine.processes.process import Failure
from torchmedic.engine.score.scorer import Scorer
from torchmedic.engine.session import Session
from torchmedic.records.protocol.load import Build
from torchmedic.records.protocol.score import FingerprintWeights
from torchmedic.records.run import Finding, Metric, Result, Variant, format_knobs
from torchmedic.records.scores import format_score
from torchmedic.workloads.workload import Workload


def fingerprint(session: Session, workload: Workload) -> str:
    """Of the weights that the workload's model has."""
    try:
        with session.worker(session.settings.fixed_knobs) as process:
            session.call(process, Build(workload))
            return session.call(process, FingerprintWeights())
    except Failure as failure:
        raise TorchmedicError(
            f"the weights of {workload.name} could not be read: {failure.reason}",
            "give a larger --budget" if failure.code == "out-of-budget" else None,
            failure.details.get("trace"),
        ) from failure


def hold_to_score(scorer: Scorer, workload: Workload, variant: Variant, result: Result) -> None:
    """Add the score to the accuracy check's `result`, and a finding if it is too low."""
    session = scorer.session
    assert scorer.min_score is not None
    session.progress.stage(f"scoring {format_knobs(variant.knobs)}")
    try:
        with session.worker_with(workload, variant) as process:
            score = scorer.score(process, list(scorer.samples))
    except Failure as failure:
        result.details.pop("passed", None)
        session.finish(result, failure)
        return
    result.metrics["score"] = Metric(score.mean, "")
    result.details["score"] = asdict(score)
    if score.mean < scorer.min_score:
        result.details["passed"] = False
        knobs = variant.without(*session.settings.fixed_knobs).knobs
        message = (
            f"under {format_knobs(knobs)}, {scorer.metric} is {format_score(score.mean)}, "
            f"where {scorer.min_score:g} is the least allowed"
        )
        evidence = {"score": asdict(score), "result": result.id}
        session.run.findings.append(Finding("low-score", None, knobs, message, evidence))
