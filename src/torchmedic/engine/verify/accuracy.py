"""The accuracy check: judge a variant, name what is wrong, and spare the layers at fault."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from torchmedic.catalog.knobs import LOSSY, active, get_knob, needing
from torchmedic.core.faults import Fault
from torchmedic.engine.processes.process import Failure, Process
from torchmedic.engine.score.scorer import Scorer
from torchmedic.engine.session import Session
from torchmedic.engine.verify.probes import Probe
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.protocol.verify import (
    CheckGradients,
    CheckOptions,
    CheckOutputs,
    GradientReport,
    OutputReport,
)
from torchmedic.records.run import Finding, Knobs, Layers, Metric, Result, Variant, format_knobs
from torchmedic.workloads.workload import Workload

logger = logging.getLogger(__name__)

# How often `admit` changes a variant before it gives up. Each change costs a worker.
_REPAIRS = 8
# Gradients cost several forward passes, so only the first probes get them.
_GRADIENT_PROBES = 2
# A result lists the error on this many inputs, the worst first. There may be a thousand.
_LISTED_PROBES = 32


@dataclass
class AccuracyReport:
    variant: Variant
    result: Result
    # One for each module that is wrong alone, and the input that showed it.
    faults: list[Fault] = field(default_factory=list)
    shown_by: dict[str, Probe] = field(default_factory=dict)
    # Whether the variant is right where the user's model is wrong, and so answers differently.
    changes_answers: bool = False

    @property
    def passed(self) -> bool:
        return self.result.status == "ok" and not self.faults

    @property
    def reason(self) -> str:
        return self.faults[0].describe() if self.faults else self.result.reason or ""

    def add_faults(self, faults: list[Fault], probe: Probe) -> None:
        for fault in faults:
            if fault.module not in self.shown_by:
                self.faults.append(replace(fault, probe=probe.input.name))
                self.shown_by[fault.module] = probe

    def evidence(self, fault: Fault) -> dict[str, Any]:
        return fault.evidence() | _probe_evidence(self.shown_by[fault.module])


def _probe_evidence(probe: Probe) -> dict[str, Any]:
    return {"kind": probe.input.kind, "size": probe.input.size, "input": asdict(probe.input)}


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
    # Set where the outputs prove nothing: why. Layers can still be wrong, but nothing passes.
    unverified: str | None = None
    # Set where its metric judges the answers of lossy variants, in place of the tolerance.
    scorer: Scorer | None = None
    # Whether to refuse a variant that writes another text in one of the user's own calls, even
    # where rounding alone decides it.
    keeps_text: bool = False
    # For each variant, what each probe has shown.
    _reports: dict[str, dict[str, OutputReport]] = field(default_factory=dict)
    # The kernels and probes on which every layer was right: the dearest part, so done once.
    _sound_layers: set[tuple[str, str]] = field(default_factory=set)
    # For the kernels and a probe, what the gradients were. Only `thorough` checks them again.
    _gradients: dict[tuple[str, str], GradientReport] = field(default_factory=dict)

    def is_lossy(self, knobs: Knobs) -> bool:
        return bool(needing(knobs, self.info, LOSSY))

    def _needs_outputs(self, knobs: Knobs) -> bool:
        """A runtime shows no layers, and a lossy variant's are meant to differ."""
        return bool(needing(knobs, self.info, ["runtime", *(() if self.scorer else LOSSY)]))

    def has_backward(self, knobs: Knobs) -> bool:
        """Most rewrites are for inference. A raw workload has only torch's own switches."""
        rewrites = active(knobs, process=False)
        if self.workload.tunes_for_training:
            return True
        return all(self.workload.raw and get_knob(name).can_train for name in rewrites)

    def cost(self) -> float:
        """About the seconds that judging a new variant takes, once its worker has the model."""
        second_call = sum(probe.seconds for probe in self.probes[:1] if not probe.layers)
        # A variant generates once along the original's tokens, and once by itself.
        unforced = sum(probe.seconds for probe in self.probes) if self.info.generates else 0
        return second_call + unforced + sum(probe.cost for probe in self.probes)

    def judge(
        self, variant: Variant, probes: Sequence[Probe] | None = None, stop_early: bool = False
    ) -> AccuracyReport:
        """Record a result with the metrics `error`, `rms` and perhaps `gradient_error`.

        Its details hold `strides` and perhaps `gradient_strides`: for each tensor's name, its
        `shape`, `strides` and `layout`. `stop_early` ends it at the first probe with a fault.
        """
        session, probes = self.session, probes or self.probes
        checked = AccuracyReport(variant, session.add_result(self.workload, variant.knobs, "gate"))
        reports = self._reports.setdefault(self._key(variant), {})
        failure = None
        try:
            if not probes:
                raise Failure("skipped", "not verified: no input gives an output to compare")
            self._run_probes(checked, probes, reports, stop_early)
        except Failure as raised:
            failure = raised
        seen = [(probe, reports[probe.path]) for probe in probes if probe.path in reports]
        _record(checked, seen)
        if not (failure or checked.faults):
            if undecided := next((r.undecided for _, r in seen if r.undecided), None):
                failure = Failure("skipped", f"no layer is wrong alone, but {undecided}")
            elif self.unverified:
                reason = f"not verified: {self.unverified}"
                failure = Failure("skipped", reason, {"unverified": True})
            elif probes[0].by_layers and self._needs_outputs(variant.knobs):
                reason = "not verified: only outputs can judge it, and they hardly follow the input"
                failure = Failure("skipped", reason, {"unverified": True})
            elif self.keeps_text and any(_changes_users_text(*pair) for pair in seen):
                reason = "at a near tie between two tokens, it changes the text of your own calls"
                failure = Failure("skipped", reason, {"other_text": True})
        if failure is None:
            checked.result.details["passed"] = not checked.faults
        session.finish(checked.result, failure)
        if checked.passed and any(p.original_wrong or r.changes_answers for p, r in seen):
            checked.changes_answers = checked.result.details["changes_answers"] = True
        logger.info("%s: %s", format_knobs(variant.knobs), checked.reason or "right")
        return checked

    def _key(self, variant: Variant, only_kernels: bool = False) -> str:
        knobs = active(variant.knobs)
        if only_kernels:
            knobs = {name: value for name, value in knobs.items() if get_knob(name).changes_numbers}
        return repr((knobs, variant.layers, self.workload.raw, self.tolerance, self.thorough))

    def _run_probes(
        self,
        checked: AccuracyReport,
        probes: Sequence[Probe],
        reports: dict[str, OutputReport],
        stop_early: bool,
    ) -> None:
        """Add to `reports` what this variant has not shown yet. That may need no worker."""
        variant = checked.variant
        if stop_early and any(reports[p.path].faults for p in probes if p.path in reports):
            return
        pending = [probe for probe in probes if probe.path not in reports]
        if len(pending) == 1 and len(reports) == 1:
            pending = list(probes)  # Only a later call in one worker can overwrite an output.
        gradients = self.grad and self.has_backward(variant.knobs)
        if not (pending or gradients):
            return
        with self.session.worker_with(self.workload, variant) as process:
            for probe in pending:
                reports[probe.path] = self._check_outputs(process, checked, probe)
                if stop_early and reports[probe.path].faults:
                    break
            if gradients:
                self._check_gradients(process, checked, probes[:_GRADIENT_PROBES])

    def _options(self, variant: Variant, probe: Probe) -> CheckOptions:
        first = probe == self.probes[0]
        # A knob that only moves memory has the same layers. It still gets every whole output
        # twice, since a kernel that reads stale memory is right or wrong by what lies there.
        known = (self._key(variant, only_kernels=True), probe.path) in self._sound_layers
        return CheckOptions(
            layers=probe.layers and not known,
            inside_graphs=self.thorough or probe.by_layers,
            twice=probe.layers or first,
            float64=probe.float64_fits,
            same_layout=first,
            tolerance=self.tolerance if self.is_lossy(variant.knobs) else None,
            scored=self.scorer is not None and self.is_lossy(variant.knobs),
            thorough=self.thorough,
        )

    def _check_outputs(
        self, process: Process, checked: AccuracyReport, probe: Probe
    ) -> OutputReport:
        variant = checked.variant
        request = CheckOutputs(probe.input, probe.path, self._options(variant, probe))
        try:
            report = self.session.call(process, request)
        except Failure as failure:
            failure.details |= {"probe": _probe_evidence(probe)}
            if not (request.options.twice and request.options.inside_graphs):
                failure.details = self._locate(variant, request, failure) | failure.details
            raise
        if probe.layers and not report.faults:
            self._sound_layers.add((self._key(variant, only_kernels=True), probe.path))
        return report

    def _locate(self, variant: Variant, request: CheckOutputs, failure: Failure) -> dict[str, Any]:
        """Nothing watched the call that failed, so it is made again to learn the module."""
        if "running" in failure.details or not _may_be_a_layers(failure.status, failure.details):
            return {}
        watched = replace(request, options=replace(request.options, twice=True, inside_graphs=True))
        with suppress(Failure), self.session.worker_with(self.workload, variant) as process:
            try:
                self.session.call(process, watched)
            except Failure as again:
                return again.details
        return {}

    def _check_gradients(
        self, process: Process, checked: AccuracyReport, probes: Sequence[Probe]
    ) -> None:
        result = checked.result
        for probe in probes:
            key = self._key(checked.variant, only_kernels=not self.thorough), probe.path
            if key not in self._gradients:
                request = CheckGradients(probe.input, self._options(checked.variant, probe))
                try:
                    self._gradients[key] = self.session.call(process, request)
                except Failure as failure:
                    failure.details |= {"probe": _probe_evidence(probe)}
                    raise
            report = self._gradients[key]
            checked.add_faults(report.faults, probe)
            result.details.setdefault("gradient_strides", report.strides)
            if report.error is not None:
                worst = max(report.error, result.value("gradient_error") or 0)
                result.metrics["gradient_error"] = Metric(worst, "")

    def report(self, checked: AccuracyReport) -> None:
        """Add a finding for each wrong layer or crash that the run does not know of yet."""
        result, findings = checked.result, self.session.run.findings
        knobs = self.session.own_knobs(checked.variant)
        under = f"under {format_knobs(knobs)}" if knobs else "as it is"
        lossy = self.is_lossy(knobs)

        def add(rule: str, module: str | None, text: str, evidence: dict[str, Any]) -> None:
            known = next((f for f in findings if (f.rule, f.module) == (rule, module)), None)
            if known is None:
                evidence = evidence | {"result": result.id, "also": []}
                findings.append(Finding(rule, module, knobs, f"{under}, {text}", evidence))
            elif knobs not in (known.knobs, *known.evidence.setdefault("also", [])):
                known.evidence["also"].append(knobs)

        for fault in checked.faults:
            if lossy and not (self.thorough or fault.quantized):
                continue  # That is the price of the knob, and no fault to report.
            evidence = checked.evidence(fault)
            if fault.wrong:
                limit = " by --tolerance" if lossy and fault.describe().endswith("allowed") else ""
                add("wrong-result", fault.module, fault.describe() + limit, evidence)
            if fault.varies:
                add("nondeterministic", fault.module, fault.describe_variation(), evidence)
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
            failures.append(checked)
            repaired = variant.with_layers(_exceptions(checked, self.workload.train))
            if repaired == variant or not active(variant.knobs, process=False):
                break
            variant = repaired
        return failures[0]


def _record(checked: AccuracyReport, seen: list[tuple[Probe, OutputReport]]) -> None:
    """Put what the probes showed into the result."""
    if not seen:
        return
    gradient_faults = [(fault, checked.shown_by[fault.module]) for fault in checked.faults]
    checked.faults, checked.shown_by = [], {}
    for probe, report in seen:
        checked.add_faults(report.faults, probe)
    for fault, probe in gradient_faults:  # A wrong output explains a wrong gradient.
        checked.add_faults([fault], probe)
    result, wholes = checked.result, [report.whole for _, report in seen]
    worst = max(wholes, key=lambda whole: whole.error)
    result.metrics |= {"error": Metric(worst.error, ""), "rms": Metric(worst.rms, "")}
    result.details["strides"] = seen[0][1].strides
    if texts := [report.tokens for _, report in seen if report.tokens]:
        result.details["tokens"] = {
            "calls": len(texts),
            "same_text": sum(text.same_text for text in texts),
            "positions": sum(text.positions for text in texts),
            "flipped": sum(text.flipped for text in texts),
            "widest_lead": max(text.widest_lead for text in texts),
        }
    elif integers := sum(whole.integers for whole in wholes):
        mismatched = sum(whole.mismatched for whole in wholes)
        result.details["integers"] = {"total": integers, "mismatched": mismatched}
    if len(seen) > _LISTED_PROBES:
        seen = sorted(seen, key=lambda pair: -pair[1].whole.size)[:_LISTED_PROBES]
    result.details["probes"] = [
        {"probe": probe.input.name, "allowed": report.allowed, "repeatable": report.repeatable}
        | asdict(report.whole)
        for probe, report in seen
    ]


def _changes_users_text(probe: Probe, report: OutputReport) -> bool:
    tokens = report.tokens
    return (
        probe.input.kind == "data"
        and tokens is not None
        and not (tokens.same_text or tokens.sampled)
    )


def _may_be_a_layers(status: str, details: dict[str, Any]) -> bool:
    """Only an exception has a trace. No layer is to blame for running out of memory or time."""
    return status in ("crashed", "timeout") or (status == "failed" and "trace" in details)


def _exceptions(checked: AccuracyReport, train: bool) -> Layers:
    """The per-layer exceptions that may cure a failure. The root cannot be left alone."""
    status, details = checked.result.status, checked.result.details
    names: list[str | None] = [fault.module for fault in checked.faults]
    if _may_be_a_layers(status, details):
        if status == "failed" and not details.get("in_layer"):
            # A module's own code raised. In training, a layer's layout may have reached it.
            for before in details.get("recent", []) if train else ():
                if before and "output" not in checked.variant.layers.get(before, {}):
                    return {before: {"output": "contiguous"}}
            names.append(details.get("module"))
        else:
            names.append(details.get("running"))
    return {name: {"rewrite": False} for name in names if name}
