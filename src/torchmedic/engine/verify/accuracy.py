"""The equivalence gate: judge a variant, name what is wrong, and spare the layers at fault."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torchmedic.catalog.knobs import active, get_knob
from torchmedic.core.model_info import Facts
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
class Gate:
    session: Session
    workload: Workload
    facts: Facts
    probes: Sequence[Probe]
    tolerance: float = 2e-2
    # Also check input and parameter gradients, wherever the variant has a backward pass.
    grad: bool = False
    # Name the kernel of each wrong layer, and report a lossy variant that misses the tolerance.
    thorough: bool = False
    # The kernels and probes on which every layer was right: the dearest part, so done once.
    _sound: set[str] = field(default_factory=set)

    def is_lossy(self, knobs: Knobs) -> bool:
        needs = {get_knob(name).permission(value, self.facts) for name, value in knobs.items()}
        return bool(needs & {"lossy", "pad"})

    def has_backward(self, knobs: Knobs) -> bool:
        """Our rewrites are for inference. A raw workload has only torch's own switches."""
        switches = {"layout", "onednn", "fastpath", "denormals", "dtype"}
        return active(knobs, process=False).keys() <= (switches if self.workload.raw else set())

    def judge(
        self, variant: Variant, probes: Sequence[Probe] | None = None, stop_early: bool = False
    ) -> Judgement:
        """Record a result with the metrics `error`, `rms` and perhaps `gradient_error`.

        Its details hold `strides` and perhaps `gradient_strides`: for each tensor's name, its
        `shape`, `strides` and `layout`. `stop_early` ends it at the first probe with a fault.
        """
        session, probes = self.session, probes or self.probes
        judgement = Judgement(variant, session.add_result(self.workload, variant.knobs, "gate"))
        try:
            if not probes:
                raise Failure("skipped", "no probe has a reference to compare with")
            with session.worker(variant.knobs) as process:
                session.call(process, "load.variant.build", workload=vars(self.workload))
                session.call(process, "load.variant.rewrite", **vars(variant))
                unjudged = self._outputs(process, judgement, probes, stop_early)
                if self.grad and self.has_backward(variant.knobs):
                    self._gradients(process, judgement, probes[:_GRADIENT_PROBES])
            if unjudged and not judgement.faults:
                raise Failure("skipped", f"no layer is wrong alone, but {unjudged}")
        except Failure as failure:
            session.finish(judgement.result, failure)
            return judgement
        judgement.result.details["passed"] = not judgement.faults
        session.finish(judgement.result)
        return judgement

    def _ask(self, process: Process, op: str, judgement: Judgement, probe: Probe) -> Any:
        details = judgement.result.details
        details["probe"] = {"kind": probe.kind, "size": probe.size}
        report = self.session.call(
            process,
            op,
            probe=vars(probe) | {"first": "probes" not in details},
            tolerance=self.tolerance if self.is_lossy(judgement.variant.knobs) else None,
            thorough=self.thorough,
        )
        for fault in report["faults"]:
            if all(fault["module"] != known["module"] for known in judgement.faults):
                judgement.faults.append(fault | {"probe": probe.name} | details["probe"])
        del details["probe"]
        return report

    def _outputs(
        self, process: Process, judgement: Judgement, probes: Sequence[Probe], stop_early: bool
    ) -> str:
        """Returns why the outputs could not be judged, if so."""
        result, unjudged = judgement.result, ""
        kernels = active(judgement.variant.without(*_MEMORY_KNOBS).knobs)
        for probe in probes:
            key = repr((kernels, judgement.variant.layers, self.workload.raw, probe.path))
            asked = replace(probe, layers=False) if key in self._sound else probe
            report = self._ask(process, "verify.accuracy.verify", judgement, asked)
            if probe.layers and not judgement.faults:
                self._sound.add(key)
            seen = result.details.setdefault("probes", [])
            seen.append({"probe": probe.name, "allowed": report["allowed"]} | report["whole"])
            seen[-1]["repeatable"] = report.get("repeatable")
            result.details.setdefault("strides", report.get("strides", {}))
            worst = max(seen, key=lambda whole: whole["error"])
            result.metrics |= {name: Metric(worst[name], "") for name in ("error", "rms")}
            unjudged = unjudged or report.get("unjudged", "")
            if stop_early and judgement.faults:
                break
        return unjudged

    def _gradients(self, process: Process, judgement: Judgement, probes: Sequence[Probe]) -> None:
        result = judgement.result
        for probe in probes:
            report = self._ask(process, "verify.accuracy.gradients", judgement, probe)
            result.details.setdefault("gradient_strides", report["strides"])
            if report["error"] is not None:
                worst = max(report["error"], result.value("gradient_error") or 0)
                result.metrics["gradient_error"] = Metric(worst, "")

    def report(self, judgement: Judgement) -> None:
        """Add a finding for each wrong layer or crash that the run does not know of yet."""
        result, findings = judgement.result, self.session.run.findings
        knobs = judgement.variant.without(*self.session.settings.fixed_knobs).knobs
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

        for fault in judgement.faults if self.thorough or not self.is_lossy(knobs) else []:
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

    def admit(self, variant: Variant, probes: Sequence[Probe] | None = None) -> Judgement:
        """Judge `variant`. While it fails, leave the layers at fault alone and judge it again.

        If no repair passes, the first failure is returned.
        """
        failures: list[Judgement] = []
        for _ in range(_REPAIRS + 1):
            judgement = self.judge(variant, probes, stop_early=True)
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
    names = [fault["module"] for fault in judgement.faults]
    # Only an exception has a trace. No layer is to blame for running out of memory or time.
    raised = judgement.result.status == "failed" and "trace" in details
    if raised and not details.get("in_layer"):
        # A module's own code raised, most likely at the layout that a recent layer gave it.
        for before in details.get("recent", []) if "layout" in judgement.variant.knobs else []:
            if before and "output" not in layers.get(before, {}):
                return {before: {"output": "contiguous"}}
        names.append(details.get("module"))
    elif raised or judgement.result.status in ("crashed", "timeout"):
        names.append(details.get("running"))
    return {name: {"rewrite": False} for name in names if name}
