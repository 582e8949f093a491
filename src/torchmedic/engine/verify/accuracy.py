"""The equivalence gate: judge a variant, name what is wrong, and spare the layers at fault."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torchmedic.catalog.knobs import active, get_knob
from torchmedic.core.model_info import ModelInfo
from torchmedic.core.protocol.verify import CheckGradients, CheckOutputs
from torchmedic.core.records import Finding, Knobs, Layers, Metric, Result, Variant, format_knobs
from torchmedic.core.workload import Workload
from torchmedic.engine.processes.process import Failure, Process
from torchmedic.engine.session import Session
from torchmedic.engine.verify.probes import Probe

_REPAIRS = 8
# Gradients cost several forward passes, so only the first probes get them.
_GRADIENT_PROBES = 2
# These change where memory comes from, and no kernel.
_MEMORY_KNOBS = ("allocator", "hugepages", "cache")


@dataclass
class AccuracyReport:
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


def _where(fault: dict[str, Any]) -> str:
    return f"module {fault['module']} ({fault['type']})" if fault["module"] else "the model"


def _describe_variation(fault: dict[str, Any]) -> str:
    return f"{_where(fault)} differs by {fault['varies']:.2g} between two calls on {fault['probe']}"


def describe_fault(fault: dict[str, Any]) -> str:
    where = _where(fault)
    if not fault.get("wrong", True):
        return _describe_variation(fault)
    if fault.get("gradient"):
        where = f"the gradient of the {fault['gradient']} of {where}"
    if fault["problem"]:
        return f"{where} differs: {fault['problem']}"
    return (
        f"{where} is off by {fault['error']:.2g} on {fault['probe']}, "
        f"where {fault['allowed']:.2g} is allowed"
    )


@dataclass
class AccuracyCheck:
    session: Session
    workload: Workload
    info: ModelInfo
    probes: Sequence[Probe]
    tolerance: float = 2e-2
    # Also check input and parameter gradients, wherever the variant has a backward pass.
    grad: bool = False
    # Name the kernel of each wrong layer, and report a lossy variant that misses the tolerance.
    thorough: bool = False
    # The kernels and probes on which every layer was right: the dearest part, so done once.
    _sound: set[str] = field(default_factory=set)

    def is_lossy(self, knobs: Knobs) -> bool:
        needs = {get_knob(name).permission(value, self.info) for name, value in knobs.items()}
        return bool(needs & {"lossy", "pad"})

    def has_backward(self, knobs: Knobs) -> bool:
        """Our rewrites are for inference. A raw workload has only torch's own switches."""
        switches = {"layout", "onednn", "fastpath", "denormals", "dtype"}
        return active(knobs, process=False).keys() <= (switches if self.workload.raw else set())

    def judge(
        self, variant: Variant, probes: Sequence[Probe] | None = None, stop_early: bool = False
    ) -> AccuracyReport:
        """Record a result with the metrics `error`, `rms` and perhaps `gradient_error`.

        Its details hold `strides` and perhaps `gradient_strides`: for each tensor's name, its
        `shape`, `strides` and `layout`. `stop_early` ends it at the first probe with a fault.
        """
        session, probes = self.session, probes or self.probes
        checked = AccuracyReport(variant, session.add_result(self.workload, variant.knobs, "gate"))
        try:
            if not probes:
                raise Failure("skipped", "no probe has a reference to compare with")
            with session.worker_with(self.workload, variant) as process:
                unjudged = self._outputs(process, checked, probes, stop_early)
                if self.grad and self.has_backward(variant.knobs):
                    self._gradients(process, checked, probes[:_GRADIENT_PROBES])
            if unjudged and not checked.faults:
                raise Failure("skipped", f"no layer is wrong alone, but {unjudged}")
        except Failure as failure:
            session.finish(checked.result, failure)
            return checked
        checked.result.details["passed"] = not checked.faults
        session.finish(checked.result)
        return checked

    def _ask(
        self,
        process: Process,
        check: type[CheckOutputs | CheckGradients],
        checked: AccuracyReport,
        probe: Probe,
    ) -> Any:
        details = checked.result.details
        details["probe"] = {"kind": probe.kind, "size": probe.size}
        report = self.session.call(
            process,
            check(
                probe=vars(probe) | {"first": "probes" not in details},
                tolerance=self.tolerance if self.is_lossy(checked.variant.knobs) else None,
                thorough=self.thorough,
            ),
        )
        for fault in report["faults"]:
            if all(fault["module"] != known["module"] for known in checked.faults):
                checked.faults.append(fault | {"probe": probe.name} | details["probe"])
        del details["probe"]
        return report

    def _outputs(
        self, process: Process, checked: AccuracyReport, probes: Sequence[Probe], stop_early: bool
    ) -> str:
        """Returns why the outputs could not be judged, if so."""
        result, unjudged = checked.result, ""
        kernels = active(checked.variant.without(*_MEMORY_KNOBS).knobs)
        for probe in probes:
            key = repr((kernels, checked.variant.layers, self.workload.raw, probe.path))
            asked = replace(probe, layers=False) if key in self._sound else probe
            report = self._ask(process, CheckOutputs, checked, asked)
            if probe.layers and not checked.faults:
                self._sound.add(key)
            seen = result.details.setdefault("probes", [])
            seen.append({"probe": probe.name, "allowed": report["allowed"]} | report["whole"])
            seen[-1]["repeatable"] = report.get("repeatable")
            result.details.setdefault("strides", report.get("strides", {}))
            worst = max(seen, key=lambda whole: whole["error"])
            result.metrics |= {name: Metric(worst[name], "") for name in ("error", "rms")}
            unjudged = unjudged or report.get("unjudged", "")
            if stop_early and checked.faults:
                break
        return unjudged

    def _gradients(
        self, process: Process, checked: AccuracyReport, probes: Sequence[Probe]
    ) -> None:
        result = checked.result
        for probe in probes:
            report = self._ask(process, CheckGradients, checked, probe)
            result.details.setdefault("gradient_strides", report["strides"])
            if report["error"] is not None:
                worst = max(report["error"], result.value("gradient_error") or 0)
                result.metrics["gradient_error"] = Metric(worst, "")

    def report(self, checked: AccuracyReport) -> None:
        """Add a finding for each wrong layer or crash that the run does not know of yet."""
        result, findings = checked.result, self.session.run.findings
        knobs = checked.variant.without(*self.session.settings.fixed_knobs).knobs
        if not self.thorough and active(knobs, process=False):  # A search sets many at once.
            knobs = Variant(knobs).without(*_MEMORY_KNOBS).knobs
        under = f"under {format_knobs(knobs)}" if knobs else "as it is"

        def add(rule: str, module: str | None, text: str, evidence: dict[str, Any]) -> None:
            known = next((f for f in findings if (f.rule, f.module) == (rule, module)), None)
            if known is None:
                evidence = evidence | {"result": result.id, "also": []}
                findings.append(Finding(rule, module, knobs, f"{under}, {text}", evidence))
            elif knobs not in (known.knobs, *known.evidence.setdefault("also", [])):
                known.evidence["also"].append(knobs)

        for fault in checked.faults if self.thorough or not self.is_lossy(knobs) else []:
            if fault.get("wrong", True):
                limit = " by --tolerance" if self.is_lossy(knobs) and not fault["problem"] else ""
                add("wrong-result", fault["module"], describe_fault(fault) + limit, fault)
            if fault.get("varies"):
                add("nondeterministic", fault["module"], _describe_variation(fault), fault)
        if result.status in ("crashed", "timeout"):
            details = result.details
            module, backward = details.get("running"), details.get("backward", False)
            place = f" in module {module}" if module else ""
            place += " during the backward pass" if backward else ""
            evidence = {"signal": details.get("signal"), "hang": result.status == "timeout"}
            evidence |= {"backward": backward} | details.get("probe", {})
            add("kernel-crash", module, f"the worker {result.reason}{place}", evidence)

    def admit(self, variant: Variant, probes: Sequence[Probe] | None = None) -> AccuracyReport:
        """Judge `variant`. While it fails, leave the layers at fault alone and judge it again.

        If no repair passes, the first failure is returned.
        """
        failures: list[AccuracyReport] = []
        for _ in range(_REPAIRS + 1):
            checked = self.judge(variant, probes, stop_early=True)
            self.report(checked)
            if checked.passed:
                return checked
            idle = checked.result.details.get("knob")
            if idle and len(active(variant.knobs, process=False)) > 1:
                variant = variant.without(idle)
                continue
            failures.append(checked)
            repaired = variant.with_layers(_exceptions(checked))
            if repaired == variant or not active(variant.knobs, process=False):
                break
            variant = repaired
        return failures[0] if failures else checked


def _exceptions(checked: AccuracyReport) -> Layers:
    """The per-layer exceptions that may cure a failure. The root cannot be left alone."""
    details, layers = checked.result.details, checked.variant.layers
    names = [fault["module"] for fault in checked.faults]
    # Only an exception has a trace. No layer is to blame for running out of memory or time.
    raised = checked.result.status == "failed" and "trace" in details
    if raised and not details.get("in_layer"):
        # A module's own code raised, most likely at the layout that a recent layer gave it.
        for before in details.get("recent", []) if "layout" in checked.variant.knobs else []:
            if before and "output" not in layers.get(before, {}):
                return {before: {"output": "contiguous"}}
        names.append(details.get("module"))
    elif raised or checked.result.status in ("crashed", "timeout"):
        names.append(details.get("running"))
    return {name: {"rewrite": False} for name in names if name}
