"""Where torch itself is wrong on a model: the switch that turns off the part at fault."""

from collections.abc import Sequence

from torchmedic.catalog.knobs import all_knobs
from torchmedic.engine.verify.accuracy import AccuracyCheck, AccuracyReport
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Finding, Knobs, Variant, format_knobs


def bypasses(info: ModelInfo | None = None) -> dict[str, Knobs]:
    """By the part that they turn off, the widest first. With `info`, those that the model uses."""
    return {
        knob.bypass[1]: {knob.name: knob.bypass[0]}
        for knob in all_knobs().values()
        if knob.bypass and (info is None or knob.propose(info))
    }


def _blame(finding: Finding, part: str, cure: Knobs) -> None:
    finding.message += f"; the fault is in {part}, and {format_knobs(cure)} cures it"


def check_baseline(accuracy: AccuracyCheck, baseline: Variant) -> Variant:
    """`baseline` itself or, if it is wrong, with the narrowest switch that cures it."""
    session = accuracy.session
    session.progress.stage("checking the model as it is")
    quick = [each for each in accuracy.probes if each.input.size != "large" or each.original_wrong]
    report = accuracy.judge(baseline, quick)
    accuracy.report(report)
    session.run.summary["baseline_gate"] = report.result.id
    for part, cure in reversed(bypasses().items()) if report.faults else ():
        if accuracy.judge(baseline.plus(cure)).passed:
            for finding in session.run.findings:
                if finding.rule == "wrong-result":
                    _blame(finding, part, cure)
            return baseline.plus(cure)
    return baseline


def name_the_part(finding: Finding, knobs: Knobs, reports: Sequence[AccuracyReport]) -> None:
    """Where one switch on top of `knobs` cures a finding, the fault is in what it turns off."""
    finished = [c for c in reports if c.result.status == "ok" or "unverified" in c.result.details]
    for part, cure in bypasses().items():
        bypassed = [each for each in finished if each.variant.knobs == knobs | cure]
        if any(finding.module not in each.shown_by for each in bypassed):
            _blame(finding, part, cure)
            return
