"""Chooses the inputs of the accuracy check within its time, and has their references saved once.

The user's own model gives each reference, at the cost of one call. A second reference, which is
the model in float64, then confirms as many of them as the time allows.
"""

import logging
import math
import uuid
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from torchmedic.core.faults import Fault
from torchmedic.core.machine import usable_cores
from torchmedic.core.units import GIB
from torchmedic.engine.processes.process import Failure, Process
from torchmedic.engine.session import Session
from torchmedic.engine.verify import coverage
from torchmedic.records.coverage import Coverage
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.protocol import Reply, Request
from torchmedic.records.protocol.load import Build
from torchmedic.records.protocol.verify import (
    ConfirmReference,
    FindDropout,
    OriginalRun,
    PlannedProbe,
    PlanProbes,
    ProbeInput,
    ProbePlan,
    RunOriginal,
    SecondReference,
)
from torchmedic.records.run import Finding
from torchmedic.workloads.shapes import parse_input
from torchmedic.workloads.workload import Workload

logger = logging.getLogger(__name__)

# What these take, in calls of the model: its float64 copy, its plain path, and checking each
# layer of a variant with a second call of the whole.
_FLOAT64_COST, _PLAIN_COST, _LAYERS_COST = 6, 2, 4
# Seconds that each input takes besides the model: a file, a round trip and the comparison.
_OVERHEAD = 0.005
# A reference is not timed, so for a model this slow it is worth a launch to use every core.
_SLOW = 0.5
# The user's ordinary requests may be many, so they leave a third of the time to float64.
_ORDINARY_SHARE = 2 / 3
# After this share of the time, only the first probes still get a second reference.
_CONFIRMING_SHARE = 1 / 2
# Layers are checked again for every variant, so they get only this share of the time.
_LAYERS_SHARE = 1 / 3
# A language model's logits take tens of megabytes a request.
_MOST_SAVED = 2 * GIB
_NO_ROOM = "for lack of room: a run may take half of the free space in the temporary folder"
# With fewer, nothing shows that the output follows the input, or that it outlives a later call.
_FEWEST_PROBES = 2
_LAYERS_THAT_COMPUTE = ("Conv1d", "Conv2d", "Conv3d", "Linear", "Conv1D")


@dataclass(frozen=True)
class Probe:
    input: ProbeInput
    # The file that holds its reference.
    path: str
    # About what one call of the user's model takes.
    seconds: float
    # Whether its layers are checked even if the whole output is right.
    layers: bool = False
    # Whether there is time and memory to run the whole model in float64 on it.
    float64_fits: bool = False
    # Whether the user's model is itself wrong on it, so that float64 is the reference.
    original_wrong: bool = False
    # As in `Coverage`.
    by_layers: bool = False

    @property
    def cost(self) -> float:
        """About the seconds that checking a variant on it takes."""
        return self.seconds * (1 + _LAYERS_COST if self.layers else 1)


def make_probes(
    session: Session, workload: Workload, info: ModelInfo, seconds: float
) -> list[Probe]:
    """Probes whose references take about `seconds` at most, as does checking a variant on them.

    Empty, if comparing their outputs would prove nothing.
    """
    probes, covered = collect_probes(session, workload, info, seconds)
    return [] if covered.unverified else probes


def collect_probes(
    session: Session, workload: Workload, info: ModelInfo, seconds: float
) -> tuple[list[Probe], Coverage]:
    """The run gets their coverage, and the findings that concern the model as it is."""
    session.progress.stage("computing references")
    collector = _Collector(session, workload, info, seconds, session.clock())
    try:
        probes, covered = collector.collect()
    finally:
        collector.close()
    if session.run.command != "bench":  # It has many workloads, and gives a verdict for each.
        session.run.summary["coverage"] = asdict(covered)
    return probes, covered


@dataclass
class _Reference:
    planned: PlannedProbe
    path: str
    run: OriginalRun
    confirmation: SecondReference | None = None


@dataclass
class _Collector:
    session: Session
    workload: Workload
    info: ModelInfo
    seconds: float
    start: float
    references: list[_Reference] = field(default_factory=list)
    # For each reason, the inputs that it keeps from being checked.
    left_out: dict[str, list[str]] = field(default_factory=dict)
    refused_unequal: bool = False
    process: Process | None = None
    # The bytes that the run may still save.
    room: float = math.inf

    def collect(self) -> tuple[list[Probe], Coverage]:
        try:
            plan = self._ask(PlanProbes())
        except Failure as failure:
            self.session.run.notes.append(f"No reference could be computed: {failure.reason}.")
            return [], Coverage(unverified="no-reference")
        self.room = self.session.disk_room()
        for planned in plan.probes:
            if not self._has_room_for(planned):
                self._leave_out(planned, _NO_ROOM)
            elif self._is_essential(planned) or self._has_time_for(planned):
                self._run_original(planned)
            elif not planned.ordinary:
                self._leave_out(planned, "for lack of time")
        self._look_for_dropout()
        for reference in sorted(self.references, key=lambda each: each.planned.ordinary):
            self._confirm(reference)
        self._drop_sensitive_probes()
        self._add_notes()
        unverified = coverage.why_unverified([reference.run for reference in self.references])
        by_layers = unverified == "constant" and self.info.has(*_LAYERS_THAT_COMPUTE)
        probes = self._as_probes(by_layers)
        logger.info("checking %d of %d planned inputs", len(probes), len(plan.probes))
        covered = replace(self._coverage(plan, probes), by_layers=by_layers)
        return probes, replace(covered, unverified=None if by_layers else unverified)

    def close(self) -> None:
        if self.process:
            self.process.close()

    def _ask(self, request: Request[Reply]) -> Reply:
        if self.process is None or not self.process.alive:
            knobs = self.session.settings.fixed_knobs
            # On other threads, a near tie between two tokens may fall the other way.
            if self.info.mean_latency > _SLOW and not self.info.generates:
                knobs = knobs | {"threads": max(self.info.threads, usable_cores())}
            self.process = self.session.start(knobs)
            self.session.call(self.process, Build(self.workload))
        return self.session.call(self.process, request)

    def _left(self, share: float = 1.0) -> float:
        return share * self.seconds - (self.session.clock() - self.start)

    def _call_time(self, planned: PlannedProbe) -> float:
        """On the threads that variants have, which may be fewer than this worker's."""
        return self.info.latency * planned.share + _OVERHEAD

    def _is_essential(self, planned: PlannedProbe) -> bool:
        """A recipe claims the whole range, so the top of it is always checked."""
        return len(self.references) < _FEWEST_PROBES or planned.input.size == "large"

    def _has_room_for(self, planned: PlannedProbe) -> bool:
        """Ordinary requests leave half of it to the probes that follow, and to other workloads."""
        sizes = [reference.run.file_size for reference in self.references]
        room = self.room if self._is_essential(planned) or not planned.ordinary else self.room / 2
        return sum(sizes) + max(sizes, default=0) < room

    def _has_time_for(self, planned: PlannedProbe) -> bool:
        share = _ORDINARY_SHARE if planned.ordinary else 1.0
        saved = sum(reference.run.file_size for reference in self.references)
        checking = sum(self._call_time(reference.planned) for reference in self.references)
        left = min(self._left(share), share * self.seconds - checking)
        return self._call_time(planned) <= left and not (planned.ordinary and saved > _MOST_SAVED)

    def _leave_out(self, planned: PlannedProbe, why: str) -> None:
        self.left_out.setdefault(why, []).append(planned.input.name)

    def _run_original(self, planned: PlannedProbe, plain: bool = False) -> None:
        path = str(self.session.folder / f"{uuid.uuid4().hex}.pt")
        try:
            run = self._ask(RunOriginal(planned.input, path, plain))
        except Failure as failure:
            raised = failure.status == "failed" and "trace" in failure.details
            if failure.status in ("crashed", "timeout") and not plain:
                # The check of the model as it is will name the kernel that crashed.
                self._run_original(planned, plain=True)
            elif raised and planned.input.size == "unequal":
                self.refused_unequal = True
            elif self.session.patience <= 0:
                self._leave_out(planned, "for lack of time")
            else:
                self._leave_out(planned, f"where the model fails ({failure.reason})")
            return
        if run.file_size + sum(each.run.file_size for each in self.references) > self.room:
            Path(path).unlink()
            self._leave_out(planned, _NO_ROOM)
        else:
            self.references.append(_Reference(planned, path, run))

    def _look_for_dropout(self) -> None:
        first = next((each for each in self.references if each.run.random), None)
        if first is None or self.workload.train:
            return
        try:
            fault = self._ask(FindDropout(first.planned.input, first.path))
        except Failure as failure:
            logger.info("could not look for dropout: %s", failure.reason)
            return
        if fault:
            fault = replace(fault, probe=first.planned.input.name)
            line = f", at {fault.line}" if fault.line else ""
            self._add_finding(
                "nondeterministic",
                fault,
                f"dropout stays on in eval mode in {fault.where}{line}, so two calls on "
                f"{fault.probe} differ by {fault.varies:.2g}; apply it only if self.training",
            )

    def _float64_fits_in_memory(self, planned: PlannedProbe) -> bool:
        unfolded = 8 * self.info.largest_unfolded * planned.share
        limit = self.session.settings.kill_memory or math.inf
        return unfolded + 4 * self.info.rss < limit / 2

    def _confirm(self, reference: _Reference) -> None:
        planned = reference.planned
        is_first = reference in self.references[:_FEWEST_PROBES]
        left = self._left(1.0 if is_first else _CONFIRMING_SHARE)
        call_time = self._call_time(planned)
        float64 = _FLOAT64_COST * call_time <= left and self._float64_fits_in_memory(planned)
        # The plain path says less, so it stands in only where the time is ample.
        if not float64 and (planned.ordinary or _PLAIN_COST * call_time > left / 2):
            return
        try:
            found = self._ask(ConfirmReference(planned.input, reference.path, float64))
        except Failure as failure:
            logger.info("no second reference for %s: %s", planned.input.name, failure.reason)
            return
        reference.confirmation = found
        if found.precision_loss:
            fault = replace(found.precision_loss, probe=planned.input.name)
            position = f" at {fault.difference.position}" if fault.difference.index else ""
            self._add_finding(
                "precision-loss",
                fault,
                f"in {self.info.dtype}, {fault.where} is off from float64 by "
                f"{fault.difference.error:.2g}{position} on {fault.probe}, through rounding "
                "alone; centre or rescale its input, or compute it in a wider type",
            )

    def _add_finding(self, rule: str, fault: Fault, message: str) -> None:
        findings = self.session.run.findings
        if all((known.rule, known.module) != (rule, fault.module) for known in findings):
            findings.append(Finding(rule, fault.module, {}, message, fault.evidence()))

    def _drop_sensitive_probes(self) -> None:
        """Values that the model was not made for may amplify rounding, and then test nothing."""
        usual_values = ("data", "padded", *(r.planned.input.kind for r in self.references[:1]))
        for reference in list(self.references):
            if len(self.references) <= _FEWEST_PROBES:
                return
            found, planned = reference.confirmation, reference.planned
            if found and found.agreement == "sensitive" and planned.input.kind not in usual_values:
                self.references.remove(reference)
                self._leave_out(planned, "where rounding or ties alone change the output")

    def _add_notes(self) -> None:
        notes = []
        if any(reference.run.random for reference in self.references):
            notes.append(
                "The model draws random numbers, so it is compared under one seed, and not with "
                "float64."
            )
        for reference in self.references:
            found, probe = reference.confirmation, reference.planned.input
            if found and found.agreement == "unfaithful":
                notes.append(
                    "A copy of the model gives other outputs than the model does, so float64 "
                    "cannot judge its rounding."
                )
            elif found and found.agreement == "sensitive" and probe.kind == "random":
                notes.append(
                    "On random input, rounding or ties alone change the model's output. Real "
                    "inputs, given with --data, would tell whether it loses precision."
                )
        reasons = [f"{_some_of(names)}, {why}" for why, names in self.left_out.items()]
        if reasons:
            notes.append(f"Not probed: {'; '.join(reasons)}.")
        self.session.run.notes += dict.fromkeys(notes)

    def _as_probes(self, by_layers: bool) -> list[Probe]:
        """Every input's whole output is checked. Layers are too, for as long as the time lasts."""
        times = [self._call_time(reference.planned) for reference in self.references]
        left = min(self.seconds - sum(times), _LAYERS_SHARE * self.seconds)
        probes: list[Probe] = []
        for reference, call_time in zip(self.references, times, strict=True):
            planned, found = reference.planned, reference.confirmation
            layers = not planned.ordinary and _LAYERS_COST * call_time <= left
            # In generation they are checked in the first few steps only, so there is time for one.
            layers = layers or (self.info.generates and not probes)
            layers = layers or (by_layers and len(probes) < _FEWEST_PROBES)
            if layers:
                left -= _LAYERS_COST * call_time
            has_time = _FLOAT64_COST * call_time <= self.seconds
            probes.append(
                Probe(
                    planned.input,
                    reference.path,
                    call_time,
                    layers,
                    float64_fits=has_time and self._float64_fits_in_memory(planned),
                    original_wrong=found is not None and found.agreement == "wrong",
                    by_layers=by_layers,
                )
            )
        return probes

    def _coverage(self, plan: ProbePlan, probes: list[Probe]) -> Coverage:
        runs = [reference.run for reference in self.references]
        confirmed = [each.confirmation for each in self.references if each.confirmation]
        specs = [parse_input(text) for text in self.info.inputs]
        real = sum(probe.input.kind == "data" for probe in probes)
        from_ranges = not (plan.real_calls or self.workload.replay or self.workload.log)
        return Coverage(
            real_calls=plan.real_calls,
            real_calls_checked=real,
            probes=len(probes) - real,
            padded=sum(run.padded for run in runs),
            unequal=sum(probe.input.size == "unequal" for probe in probes),
            float64=sum(found.float64 and found.agreement != "unfaithful" for found in confirmed),
            layers=sum(probe.layers for probe in probes),
            empty=sum(map(coverage.is_empty, runs)),
            tied=coverage.tied_dimensions(specs, runs),
            refused_unequal=self.refused_unequal,
            timed_tied=from_ranges and bool(coverage.equal_ranges(specs)),
        )


def _some_of(names: list[str], most: int = 3) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
