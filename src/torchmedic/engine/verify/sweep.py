"""`check OPERATOR --sweep`: seeded random configurations, with failures grouped and shrunk."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from random import Random
from typing import Any

from torchmedic.catalog.knobs import active
from torchmedic.catalog.operators import Operator, get_operator
from torchmedic.engine.processes.process import Failure, Process
from torchmedic.engine.session import Session
from torchmedic.engine.verify.accuracy import AccuracyCheck
from torchmedic.engine.verify.repro import Reducer
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.protocol.verify import Sweep, SweptVariant
from torchmedic.records.run import Finding, Knobs, Metric, Variant, format_knobs
from torchmedic.workloads.workload import Workload

DEFAULT_BUDGET = 60.0
# Each --seed has this many configurations to itself.
SEEDS = 10**9
# A configuration takes milliseconds, so unless --timeout says otherwise this much is a hang.
HANG = 10.0
_BATCH = 1.0
# The part of the budget that is kept for shrinking what is found.
_SHRINKING = 0.35


@dataclass
class Tally:
    """Of one variant: the configurations that it had something to act on, and their exceptions."""

    tried: int = 0
    raised: Counter[str] = field(default_factory=Counter)
    problem: str | None = None


@dataclass
class Sweeper:
    """It holds no session, so that it can travel to a host of a cluster."""

    workload: Workload
    variants: list[Knobs]
    tolerance: float
    grad: bool
    hang: float
    # By the variant's text.
    tallies: defaultdict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    # The wrong results and crashes, each with its seed.
    failures: list[dict[str, Any]] = field(default_factory=list)

    def run(self, session: Session, repro: Path | None, part: tuple[int, int] = (0, 1)) -> None:
        """`part` is which of how many equal spans of the seeds to draw from."""
        budget = session.settings.budget or DEFAULT_BUDGET
        session.progress.stage(f"sweeping {self.workload.name}")
        span = SEEDS // part[1]
        first = session.settings.seed * SEEDS + part[0] * span
        middle = first + span // 2
        self.try_seeds(session, range(first, middle), session.left - _SHRINKING * budget)
        if not self.failures:  # Nothing to shrink so far, so the sweep gets most of that time.
            self.try_seeds(session, range(middle, first + span), session.left - budget / 8)
        for knobs in self.variants:
            self._record(session, knobs)
        self._conclude(session, repro)

    def try_seeds(self, session: Session, seeds: range, seconds: float) -> None:
        """For about `seconds`. Variants of one process setting share a worker."""
        accuracy = AccuracyCheck(session, self.workload, ModelInfo(), [])
        groups: dict[str, list[SweptVariant]] = {}
        for knobs in self.variants:
            grad = self.grad and accuracy.has_backward(knobs)
            swept = SweptVariant(knobs, grad, self.tolerance if accuracy.is_lossy(knobs) else None)
            groups.setdefault(format_knobs(active(knobs, process=True)), []).append(swept)
        end = session.clock() + seconds
        for number, group in enumerate(groups.values()):
            deadline = session.clock() + (end - session.clock()) / (len(groups) - number)
            self._run_group(session, seeds, deadline, group)

    def _run_group(
        self, session: Session, seeds: range, deadline: float, group: list[SweptVariant]
    ) -> None:
        tallies = [self.tallies[format_knobs(each.knobs)] for each in group]
        idle: list[Counter[str]] = [Counter() for _ in group]
        process: Process | None = None
        tried, problem, silent = 0, None, None
        while seeds and not problem:
            left, ended = deadline - session.clock(), None
            if left <= 0 and silent != seeds:
                break
            try:
                if process is None or not process.alive:
                    process = session.start(group[0].knobs)
                span = [seeds.start, seeds.stop, seeds.step]
                request = Sweep(self.workload.name, span, min(left, _BATCH), group)
                process.send(request).result(min(_BATCH + self.hang, session.patience))
                notes = process.notes
            except Failure as failure:
                ended, notes = failure, failure.details
            batch = notes.get("tally", {"done": 0, "failures": [], "raised": []})
            self.failures += batch["failures"]
            counters = [tally.raised for tally in tallies] + idle
            for counts, said in zip(
                counters, batch["raised"] + batch.get("idle", []), strict=False
            ):
                counts.update(said)
            done = batch["done"]
            if ended and session.patience <= 0:
                deadline, silent = 0, None
            elif ended and ended.status == "timeout" and silent != seeds[done:]:
                silent = seeds[done:]  # A busy machine is silent too, so a hang must recur.
            elif ended and ended.status in ("crashed", "timeout") and "seed" in notes:
                crash = {key: notes.get(key) for key in ("seed", "kind", "backward", "signal")}
                crash["knobs"] = notes.get("knobs") or group[0].knobs
                crash |= {"hang": ended.status == "timeout", "reason": ended.reason}
                self.failures.append(crash | {"rule": "kernel-crash"})
                done += 1
            elif ended:
                problem = ended.reason
            tried, seeds = tried + done, seeds[done:]
        if process:
            process.close()
        for tally, unused in zip(tallies, idle, strict=True):
            tally.tried += tried - unused.total()
            always_idle = next(iter(unused), None) if unused.total() == tried else None
            tally.problem = tally.problem or problem or always_idle

    def _record(self, session: Session, knobs: Knobs) -> None:
        tally = self.tallies[format_knobs(knobs)]
        workload = replace(self.workload, params={"operator": self.workload.name})
        result = session.add_result(workload, knobs, "sweep")
        rules = Counter(each["rule"] for each in self.failures if each["knobs"] == knobs)
        counts = {"configurations": tally.tried, "crashes": rules["kernel-crash"]}
        counts |= {"wrong": rules["wrong-result"], "exceptions": tally.raised.total()}
        result.metrics = {name: Metric(count, "") for name, count in counts.items()}
        result.details["exceptions"] = dict(tally.raised.most_common(5))
        problem = tally.problem
        if tally.tried <= tally.raised.total():
            problem = problem or next(iter(result.details["exceptions"]), "the budget ran out")
        session.finish(result, Failure("skipped", problem) if problem else None)

    def _conclude(self, session: Session, repro: Path | None) -> None:
        """A finding for each group of failures."""
        groups: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
        for failure in self.failures:
            backward = bool(failure.get("backward") or failure.get("gradient"))
            key = failure["rule"], format_knobs(failure["knobs"]), backward, failure.get("kernel")
            groups.setdefault(key, []).append(failure)
        operator = get_operator(self.workload.name)
        findings = [_finding(session, operator, group) for group in groups.values()]
        session.run.findings += findings
        session.save(now=True)
        for number, (finding, group) in enumerate(zip(findings, groups.values(), strict=True)):
            session.progress.stage(f"shrinking failure {number + 1} of {len(findings)}")
            self._reduce(
                session, finding, group, session.left / (len(findings) - number) / 2, repro
            )

    def _reduce(
        self,
        session: Session,
        finding: Finding,
        group: list[dict[str, Any]],
        seconds: float,
        repro: Path | None,
    ) -> None:
        """A crash may be the work of an earlier configuration, so several are tried alone."""
        operator, deadline = get_operator(self.workload.name), session.clock() + seconds
        for number, failure in enumerate(group):
            if session.patience <= 0 or (number and session.clock() > deadline):
                break
            workload = operator.workload(failure["params"], failure["seed"] % 2**32)
            probe = {"kind": failure["kind"]}
            alone = replace(finding, evidence=finding.evidence | probe | {"input": probe})
            reducer = Reducer(session, workload, Variant(failure["knobs"]), alone, self.hang)
            if reducer.reduce(deadline):
                if repro:
                    reducer.write(repro)
                own = {k: v for k, v in failure.items() if k in finding.evidence}
                finding.evidence = alone.evidence | own
                return
        finding.evidence["no_repro"] = (
            "the budget ran out"
            if session.patience <= 0
            else "none that was tried alone failed again; an earlier one may have corrupted memory"
        )


def _finding(session: Session, operator: Operator, group: list[dict[str, Any]]) -> Finding:
    """Sorts `group`, so that its smallest configuration stands for it."""
    for failure in group:
        failure["params"] = operator.sample(Random(failure["seed"]))
    group.sort(key=lambda failure: operator.work(failure["params"]).elements)
    first = group[0]
    knobs = session.own_knobs(Variant(first["knobs"]))
    many = len(group) > 1
    if first["rule"] == "kernel-crash":
        ends = {"a hang" if each["hang"] else each["signal"] or "an exit" for each in group}
        how = ", ".join(sorted(ends))
        what = f"ended the worker{' in the backward pass' if first['backward'] else ''} ({how})"
    else:
        worst = max(failure["error"] for failure in group)
        thing = "gradient" if first.get("gradient") else "output"
        what = f"gave a wrong {thing}, off by {'up to ' if many else ''}{worst:.2g}"
        if worst <= first["allowed"]:
            what = "gave wrong integers"
    under = f"under {format_knobs(knobs)}" if knobs else "as it is"
    message = f"{under}, {len(group)} configuration{'s' if many else ''} of {operator.name} {what}"
    evidence = {k: v for k, v in first.items() if k not in ("rule", "knobs", "module")}
    evidence["seeds"] = [failure["seed"] for failure in group]
    return Finding(first["rule"], "", knobs, message, evidence)
