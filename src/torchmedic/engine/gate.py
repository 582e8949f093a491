"""The equivalence gate: judge a variant, name what is wrong, and spare the layers at fault."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torchmedic.catalog.knobs import active, get_knob
from torchmedic.core.facts import Facts
from torchmedic.core.records import Finding, Knobs, Layers, Metric, Result, Variant, format_knobs
from torchmedic.core.workload import Workload
from torchmedic.engine.probes import Probe
from torchmedic.engine.process import Failure
from torchmedic.engine.session import Session

_REPAIRS = 5


@dataclass
class Judgement:
    variant: Variant
    result: Result
    # One for each layer that was wrong alone, as `worker.blame` describes it, with its probe.
    faults: list[dict[str, Any]] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return self.result.status == "ok" and not self.faults

    @property
    def reason(self) -> str:
        return describe_fault(self.faults[0]) if self.faults else self.result.reason or ""


def describe_fault(fault: dict[str, Any]) -> str:
    where = f"module {fault['module']} ({fault['type']})" if fault["module"] else "the model"
    if fault["problem"]:
        return f"{where} differs: {fault['problem']}"
    return (
        f"{where} is off by {fault['error']:.2g} on {fault['probe']}, "
        f"where {fault['allowed']:.2g} is allowed"
    )


@dataclass
class Gate:
    session: Session
    workload: Workload
    facts: Facts
    probes: Sequence[Probe]
    tolerance: float = 2e-2

    def is_lossy(self, knobs: Knobs) -> bool:
        needs = {get_knob(name).permission(value, self.facts) for name, value in knobs.items()}
        return bool(needs & {"lossy", "pad"})

    def judge(self, variant: Variant, probes: Sequence[Probe] | None = None) -> Judgement:
        """Record a result, with the worst whole-model error as its metric."""
        session, knobs = self.session, variant.knobs
        judgement = Judgement(variant, session.add_result(self.workload, knobs, "gate"))
        tolerance = self.tolerance if self.is_lossy(knobs) else None
        seen = judgement.result.details["probes"] = []
        try:
            with session.worker(knobs) as process:
                session.call(process, "variant.build", workload=vars(self.workload))
                session.call(process, "variant.rewrite", **vars(variant))
                for probe in probes or self.probes:
                    request = vars(probe) | {"first": not seen}
                    report = session.call(
                        process, "gate.verify", probe=request, tolerance=tolerance
                    )
                    seen.append(
                        {"probe": probe.name, "allowed": report["allowed"]} | report["whole"]
                    )
                    known = {fault["module"] for fault in judgement.faults}
                    for fault in report["faults"]:
                        if fault["module"] not in known:
                            known.add(fault["module"])
                            judgement.faults.append(fault | {"probe": probe.name})
        except Failure as failure:
            session.finish(judgement.result, failure)
            return judgement
        worst = max(seen, key=lambda whole: whole["error"])
        judgement.result.metrics = {name: Metric(worst[name], "") for name in ("error", "rms")}
        judgement.result.details["passed"] = not judgement.faults
        session.finish(judgement.result)
        return judgement

    def report(self, judgement: Judgement) -> None:
        """Add a finding for each wrong layer or crash that the run does not know of yet."""
        result, findings = judgement.result, self.session.run.findings
        knobs = judgement.variant.without(*self.session.settings.fixed_knobs).knobs
        under = f"under {format_knobs(knobs)}" if knobs else "as it is"
        new = [
            Finding(
                "wrong-result", fault["module"], knobs, f"{under}, {describe_fault(fault)}", fault
            )
            for fault in ([] if self.is_lossy(knobs) else judgement.faults)
        ]
        if result.status in ("crashed", "timeout"):
            module = result.details.get("running")
            message = (
                f"{under}, the worker {result.reason}{f' in module {module}' if module else ''}"
            )
            evidence = {"result": result.id, "signal": result.details.get("signal")}
            new.append(Finding("kernel-crash", module, knobs, message, evidence))
        known = {(finding.rule, finding.module) for finding in findings}
        findings += [finding for finding in new if (finding.rule, finding.module) not in known]

    def admit(self, variant: Variant, probes: Sequence[Probe] | None = None) -> Judgement:
        """Judge `variant`. While it fails, leave the layers at fault alone and judge it again.

        If no repair passes, the first failure is returned.
        """
        failures: list[Judgement] = []
        for _ in range(_REPAIRS + 1):
            judgement = self.judge(variant, probes)
            self.report(judgement)
            if judgement.passed:
                return judgement
            idle = judgement.result.details.get("knob")
            if idle and len(active(variant.knobs, process=False)) > 1:
                variant = variant.without(idle)
                continue
            failures.append(judgement)
            repaired = variant.with_layers(_exceptions(judgement))
            if repaired == variant or not active(variant.knobs, process=False):
                break
            variant = repaired
        return failures[0] if failures else judgement


def _exceptions(judgement: Judgement) -> Layers:
    """The per-layer exceptions that may cure a failure. The root cannot be left alone."""
    details, layers = judgement.result.details, judgement.variant.layers
    names = [fault["module"] for fault in judgement.faults] + [details.get("running")]
    if judgement.result.status == "failed" and not details.get("running"):
        # A module's own code raised, most likely at the layout that the last layer gave it.
        before = details.get("finished")
        if before and "output" not in layers.get(before, {}):
            return {before: {"output": "contiguous"}}
        names.append(details.get("module"))
    return {name: {"rewrite": False} for name in names if name}
