"""Finds the knob values that findings would advise, but that would do nothing to this model."""

from collections.abc import Sequence

from torchmedic.catalog.knobs import environment, get_knob
from torchmedic.core.errors import Unavailable
from torchmedic.engine.processes.process import Failure
from torchmedic.engine.session import Session
from torchmedic.records.run import Finding, Knobs, Value, Variant, format_knobs
from torchmedic.workloads.workload import Workload

Setting = tuple[str, Value]


def find_idle_knobs(
    session: Session, workload: Workload, held: Variant, findings: Sequence[Finding]
) -> dict[str, str]:
    """The reason for each such value, by its text. `held` is what the recipe has.

    The search has tried most values. Only for advice that it did not reach is a model rewritten.
    """
    results = session.run.results
    working = {setting for r in results if r.status == "ok" for setting in r.knobs.items()}
    idle: dict[Setting, str] = {}
    for result in results:
        if (name := result.details.get("knob")) in result.knobs:
            idle[name, result.knobs[name]] = result.reason or ""
    for finding in findings:
        for setting in (s for fix in finding.evidence["proposed"] for s in fix.items()):
            try:
                environment(dict([setting]), session.launcher.base_environment)
            except Unavailable as error:
                idle[setting] = error.message
        if finding.knobs.items() <= held.knobs.items():
            continue
        # The advice is the first proposal that has something left.
        for fix in finding.evidence["proposed"]:
            while unknown := _unknown_rewrites(fix, {*working, *idle}):
                failure = _try_rewrite(session, workload, held.plus(unknown))
                if failure and (name := failure.details.get("knob")) in unknown:
                    idle[name, unknown[name]] = failure.reason
                else:
                    working |= unknown.items()
            if fix.items() - (idle.keys() - working):
                break
    return {
        (text := format_knobs(dict([setting]))): reason.removeprefix(f"{text} has no effect: ")
        for setting, reason in idle.items()
        if setting not in working
    }


def _unknown_rewrites(fix: Knobs, known: set[Setting]) -> Knobs:
    return {k: v for k, v in fix.items() if (k, v) not in known and not get_knob(k).process}


def _try_rewrite(session: Session, workload: Workload, variant: Variant) -> Failure | None:
    try:
        with session.worker_with(workload, variant):
            return None
    except Failure as failure:
        return failure
