"""`check OPERATOR --sweep`: seeded random configurations, with failures grouped and shrunk."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

from torchmedic.catalog.knobs import active
from torchmedic.catalog.operators import Operator, get_operator
from torchmedic.engine.processes.process import Failure, Process
from torchmedic.engine.session import Session
from torchmedic.engine.verify.accuracy import AccuracyCheck
from torchmedic.engine.verify.repro import Reducer
from torchmedic.records.protocol.verify import Sweep, SweptVariant
from torchmedic.records.run import Finding, Knobs, Metric, Variant, format_knobs

DEFAULT_BUDGET = 60.0
# Each --seed has this many configurations to itself.
SEEDS = 10**9
# A configuration takes milliseconds, so unless --timeout says otherwise this much is a hang.
HANG = 10.0
_BATCH = 1.0
# The part of the budget that is kept for shrinking what is found.
_SHRINKING = 0.35

# `variants` holds, for each one: its knobs, how many configurations it was given, and how often
# each exception was raised. `failures` holds the wrong results and crashes, each with its seed.
Slice = dict[str, Any]


def run_slice(
    accuracy: AccuracyCheck,
    seeds: Sequence[int],
    seconds: float,
    variants: Sequence[Knobs],
    hang: float,
) -> Slice:
    """Try `range(*seeds)` for about `seconds`. Variants of one process setting share a worker."""
    groups: dict[str, list[Knobs]] = {}
    for knobs in variants:
        groups.setdefault(format_knobs(active(knobs, process=True)), []).append(knobs)
    found: Slice = {"variants": [], "failures": []}
    clock = accuracy.session.clock
    end = clock() + seconds
    for number, group in enumerate(groups.values()):
        deadline = clock() + (end - clock()) / (len(groups) - number)
        _run_group(accuracy, range(*seeds), deadline, group, hang, found)
    return found


def _run_group(
    accuracy: AccuracyCheck,
    seeds: range,
    deadline: float,
    group: list[Knobs],
    hang: float,
    found: Slice,
) -> None:
    session = accuracy.session
    swept = [
        SweptVariant(
            knobs,
            grad=accuracy.grad and accuracy.has_backward(knobs),
            tolerance=accuracy.tolerance if accuracy.is_lossy(knobs) else None,
        )
        for knobs in group
    ]
    raised: list[Counter[str]] = [Counter() for _ in group]
    idle: list[Counter[str]] = [Counter() for _ in group]
    process: Process | None = None
    tried, problem, silent = 0, None, None
    while seeds and not problem and ((left := deadline - session.clock()) > 0 or silent == seeds):
        ended = None
        try:
            if process is None or not process.alive:
                process = session.start(group[0])
            span = [seeds.start, seeds.stop, seeds.step]
            request = Sweep(accuracy.workload.name, span, min(left, _BATCH), swept)
            process.send(request).result(min(_BATCH + hang, session.patience))
            notes = process.notes
        except Failure as failure:
            ended, notes = failure, failure.details
        tally = notes.get("tally", {"done": 0, "failures": [], "raised": []})
        found["failures"] += tally["failures"]
        for counts, reasons in zip(
            raised + idle, tally["raised"] + tally.get("idle", []), strict=False
        ):
            counts.update(reasons)
        done = tally["done"]
        if ended and session.patience <= 0:
            deadline, silent = 0, None
        elif ended:
            if ended.status == "timeout" and silent != seeds[done:]:
                silent = seeds[done:]  # A busy machine is silent too, so a hang must recur.
            elif ended.status in ("crashed", "timeout") and "seed" in notes:
                crash = {key: notes.get(key) for key in ("seed", "kind", "backward", "signal")}
                crash |= {
                    "knobs": notes.get("knobs") or group[0],
                    "hang": ended.status == "timeout",
                }
                found["failures"].append(crash | {"rule": "kernel-crash", "reason": ended.reason})
                done += 1
            else:
                problem = ended.reason
        tried, seeds = tried + done, seeds[done:]
    if process:
        process.close()
    found["variants"] += [
        {"knobs": knobs, "tried": tried - unused.total(), "raised": dict(counts)}
        | {"problem": problem or (next(iter(unused), None) if unused.total() == tried else None)}
        for knobs, counts, unused in zip(group, raised, idle, strict=True)
    ]


def sweep(
    accuracy: AccuracyCheck,
    variants: Sequence[Knobs],
    hang: float,
    repro: Path | None,
    part: tuple[int, int] = (0, 1),
) -> None:
    """`part` is which of how many equal spans of the seeds to draw from."""
    session, budget = accuracy.session, accuracy.session.settings.budget or DEFAULT_BUDGET
    session.progress.stage(f"sweeping {accuracy.workload.name}")
    span = SEEDS // part[1]
    first = session.settings.seed * SEEDS + part[0] * span
    seconds = session.left - _SHRINKING * budget
    slices = [run_slice(accuracy, (first, first + span // 2), seconds, variants, hang)]
    if not slices[0]["failures"]:  # Nothing to shrink so far, so the sweep gets most of that time.
        seeds = first + span // 2, first + span
        slices.append(run_slice(accuracy, seeds, session.left - budget / 8, variants, hang))
    conclude(accuracy, slices, hang, repro)


def conclude(
    accuracy: AccuracyCheck, slices: Iterable[Slice], hang: float, repro: Path | None
) -> None:
    """Record what the slices found: a result for each variant, and a finding for each group."""
    session, operator = accuracy.session, get_operator(accuracy.workload.name)
    tallies: dict[str, list[dict[str, Any]]] = {}
    failures: list[dict[str, Any]] = []
    for part in slices:
        failures += part["failures"]
        for tally in part["variants"]:
            tallies.setdefault(format_knobs(tally["knobs"]), []).append(tally)
    for parts in tallies.values():
        _record(accuracy, parts, [f for f in failures if f["knobs"] == parts[0]["knobs"]])
    groups: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
    for failure in failures:
        backward = bool(failure.get("backward") or failure.get("gradient"))
        key = failure["rule"], format_knobs(failure["knobs"]), backward, failure.get("kernel")
        groups.setdefault(key, []).append(failure)
    findings = [_finding(session, operator, group) for group in groups.values()]
    session.run.findings += findings
    session.save(now=True)
    for number, (finding, group) in enumerate(zip(findings, groups.values(), strict=True)):
        session.progress.stage(f"shrinking failure {number + 1} of {len(findings)}")
        share = session.left / (len(findings) - number)
        _reduce(session, operator, finding, group, session.clock() + share / 2, hang, repro)


def _record(
    accuracy: AccuracyCheck, parts: list[dict[str, Any]], failures: list[dict[str, Any]]
) -> None:
    workload = replace(accuracy.workload, params={"operator": accuracy.workload.name})
    result = accuracy.session.add_result(workload, parts[0]["knobs"], "sweep")
    raised = sum((Counter(part["raised"]) for part in parts), Counter[str]())
    crashes = sum(failure["rule"] == "kernel-crash" for failure in failures)
    counts = {"configurations": sum(part["tried"] for part in parts), "crashes": crashes}
    counts |= {"wrong": len(failures) - crashes, "exceptions": raised.total()}
    result.metrics = {name: Metric(count, "") for name, count in counts.items()}
    result.details["exceptions"] = dict(raised.most_common(5))
    problem = next((part["problem"] for part in parts if part["problem"]), None)
    if counts["configurations"] <= counts["exceptions"]:
        problem = problem or next(iter(result.details["exceptions"]), "the budget ran out")
    accuracy.session.finish(result, Failure("skipped", problem) if problem else None)


def _finding(session: Session, operator: Operator, group: list[dict[str, Any]]) -> Finding:
    """Sorts `group`, so that its smallest configuration stands for it."""
    for failure in group:
        failure["params"] = operator.sample(Random(failure["seed"]))
    group.sort(key=lambda failure: operator.work(failure["params"]).elements)
    first = group[0]
    knobs = Variant(first["knobs"]).without(*session.settings.fixed_knobs).knobs
    many = len(group) > 1
    if first["rule"] == "kernel-crash":
        how = ", ".join(
            sorted({"a hang" if f["hang"] else f["signal"] or "an exit" for f in group})
        )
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


def _reduce(
    session: Session,
    operator: Operator,
    finding: Finding,
    group: list[dict[str, Any]],
    deadline: float,
    hang: float,
    repro: Path | None,
) -> None:
    """A crash may be the work of an earlier configuration, so several are tried alone."""
    for number, failure in enumerate(group):
        if session.patience <= 0 or (number and session.clock() > deadline):
            break
        workload = operator.workload(failure["params"], failure["seed"] % 2**32)
        probe = {"kind": failure["kind"]}
        alone = replace(finding, evidence=finding.evidence | probe | {"input": probe})
        reducer = Reducer(session, workload, Variant(failure["knobs"]), alone, hang)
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
