"""Checks the model as it is and, if torch itself is wrong on it, looks for a way round that."""

from torchmedic.catalog.knobs import all_knobs
from torchmedic.engine.verify.accuracy import AccuracyCheck
from torchmedic.records.run import Variant, format_knobs


def check_baseline(accuracy: AccuracyCheck, baseline: Variant) -> Variant:
    """`baseline` itself, or with the knob that turns off the part of torch that is wrong."""
    session = accuracy.session
    session.progress.stage("checking the model as it is")
    quick = [probe for probe in accuracy.probes if probe.size != "large" or probe.original_wrong]
    report = accuracy.judge(baseline, quick)
    accuracy.report(report)
    session.run.summary["baseline_gate"] = report.result.id
    if not report.faults:
        return baseline
    # The narrowest bypass comes last in the catalogue, and is the one to prefer.
    for knob in reversed(all_knobs().values()):
        if knob.bypass is None:
            continue
        value, part = knob.bypass
        cure = {knob.name: value}
        if accuracy.judge(baseline.plus(cure)).passed:
            for finding in session.run.findings:
                if finding.rule == "wrong-result":
                    finding.message += (
                        f"; the fault is in {part}, and {format_knobs(cure)} cures it"
                    )
            return baseline.plus(cure)
    return baseline
