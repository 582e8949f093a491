"""The main job: measure, search, verify, confirm, and write the recipe."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torchmedic.catalog.knobs import active, environment
from torchmedic.core.errors import TorchmedicError, unknown
from torchmedic.core.facts import Facts
from torchmedic.core.recipe import Recipe, check_replaceable, save_recipe
from torchmedic.core.records import Knobs, Result, Run, Variant, format_knobs
from torchmedic.core.units import parse_size
from torchmedic.core.workload import Workload, user_workload
from torchmedic.engine.gate import Gate, Judgement
from torchmedic.engine.goal import Goal
from torchmedic.engine.probes import make_probes
from torchmedic.engine.race import MIN_ROUNDS, Schedule, race
from torchmedic.engine.search import Search
from torchmedic.engine.session import Progress, Session
from torchmedic.engine.settings import PathLike, check_outputs, parse_settings

GOALS = ("latency", "memory")
PERMISSIONS = ("lossy", "pad", "runtime")
# No model can be loaded, searched and confirmed in less.
_LEAST_BUDGET = 15


def doctor(
    target: str,
    inputs: Sequence[str] = (),
    *,
    goal: str = "latency",
    max_memory: str | int | None = None,
    allow: Collection[str] = (),
    tolerance: float = 2e-2,
    recipe: PathLike = "torchmedic.toml",
    json: PathLike | None = None,
    threads: int | None = None,
    seed: int = 0,
    budget: str | float | None = None,
    timeout: str | float | None = None,
    kill_memory: str | int | None = None,
    requests: int = 300,
    _progress: Progress | None = None,
) -> Run:
    """Find settings that make `target` faster or leaner, prove them, and write them to `recipe`.

    The arguments are the flags of `torchmedic doctor`.
    """
    settings = parse_settings(
        json=json,
        threads=threads,
        seed=seed,
        budget=180 if budget is None else budget,
        timeout=timeout,
        kill_memory=kill_memory,
        requests=requests,
    )
    workload = user_workload(target, inputs, seed)
    if goal not in GOALS:
        raise unknown("--goal", goal, GOALS)
    words = ",".join([allow] if isinstance(allow, str) else allow).replace(",", " ").split()
    for word in set(words) - set(PERMISSIONS):
        raise unknown("--allow", word, PERMISSIONS)
    if not 0 < tolerance < 1:
        raise TorchmedicError(f"--tolerance {tolerance} is out of range", "give between 0 and 1")
    cap = None if max_memory is None else parse_size(max_memory, "--max-memory")
    check_outputs({"--json": settings.json, "--recipe": Path(recipe)}, (target.rpartition(":")[0],))
    check_replaceable(Path(recipe))
    with Session("doctor", settings, _progress) as session:
        treat(session, workload, Order(Goal(goal, cap), words, tolerance, Path(recipe)))
    return session.run


@dataclass(frozen=True)
class Order:
    goal: Goal
    allow: Collection[str]
    tolerance: float
    recipe: Path


@dataclass(frozen=True)
class _Timetable:
    """The stages after the search, and the seconds to keep for them."""

    confirm: Schedule
    memory: Schedule
    reserve: float


def _too_small(budget: float, needed: float) -> TorchmedicError:
    return TorchmedicError(
        f"--budget {budget:g}s is too small to search and confirm",
        f"give at least --budget {math.ceil(needed / 10) * 10}s",
    )


def _timetable(session: Session, facts: Facts, goal: Goal) -> _Timetable:
    budget, launch = session.settings.budget or 180, 1.1 * session.launch_time
    shortest = 2 * MIN_ROUNDS * (1.5 if facts.varying else 3) * facts.latency
    # A first look, the gate, one race of the search, three launch pairs and the memory pass.
    needed = 1.15 * (session.elapsed + 4 * launch + 5 * shortest + 25 * facts.latency + 3)
    if needed > 1.15 * budget:
        raise _too_small(budget, 1.1 * needed)
    seconds = max(budget / 70, shortest)
    launches = min(5, max(3, int(0.35 * budget / (launch + seconds))))
    requests = session.settings.requests
    replay = min(2.2 * requests * facts.latency + 1, budget * (0.2 if goal.weighs_memory else 0.1))
    return _Timetable(
        Schedule("confirm", seconds, launches, fresh=True),
        Schedule("memory", replay, fresh=True, requests=requests, largest=bool(goal.max_memory)),
        launches * (launch + seconds) + launch + replay,
    )


def treat(session: Session, workload: Workload, order: Order) -> None:
    run, budget = session.run, session.settings.budget or 180
    run.summary |= {"target": workload.name, "goal": order.goal.name, "recipe": str(order.recipe)}
    run.summary["max_memory"] = order.goal.max_memory
    if budget < _LEAST_BUDGET:
        raise _too_small(budget, 60)
    facts = session.describe(workload)
    run.summary |= {"inputs": facts.inputs, "threads": facts.threads}
    timetable = _timetable(session, facts, order.goal)
    probes = make_probes(session, workload, facts, budget / 12)
    gate = Gate(session, workload, facts, probes, order.tolerance)
    baseline = Variant(session.settings.fixed_knobs, facts.layers)
    winner, cured = None, False
    if probes:
        began = session.clock()
        start, cured = _sound_start(gate, baseline)
        # The last gate costs about what this one did.
        deadline = session.clock() + session.left - timetable.reserve - (session.clock() - began)
        winner = _search(gate, order, start, deadline)
    else:
        run.summary["outcome"] = "unverifiable"
    _conclude(gate, order, timetable, baseline, winner, cured)


def _sound_start(gate: Gate, baseline: Variant) -> tuple[Variant, bool]:
    """Where the search starts, and whether that had to cure a baseline that is itself wrong."""
    session = gate.session
    session.progress.stage("checking the model as it is")
    judgement = gate.judge(baseline, [probe for probe in gate.probes if probe.size != "large"])
    gate.report(judgement)
    session.run.summary["baseline_gate"] = judgement.result.id
    if not judgement.faults:
        return baseline, False
    cures: list[Knobs] = [{"fastpath": "off"}, {"onednn": "off"}]
    for cure in cures:
        if gate.judge(baseline.plus(cure)).passed:
            path = "torch's transformer fast path" if "fastpath" in cure else "oneDNN"
            for finding in session.run.findings:
                if finding.rule == "wrong-result":
                    finding.message += (
                        f"; the fault is in {path}, and {format_knobs(cure)} cures it"
                    )
            return baseline.plus(cure), True
    return baseline, False


def _search(gate: Gate, order: Order, start: Variant, deadline: float) -> Judgement | None:
    """The best variant, once it has passed on every probe."""
    session = gate.session
    search = Search(gate, order.goal, start, order.allow, deadline)
    session.run.summary |= {"rejected": search.rejected, "also": search.forbidden_gains}
    best = search.run()
    session.run.summary |= {"contributions": search.contributions, "untried": search.untried}
    for variant in [best, *(earlier for earlier in search.earlier if earlier != best)][:3]:
        if variant.knobs == session.settings.fixed_knobs:
            break
        session.progress.stage("verifying the best variant on every probe")
        judgement = gate.admit(variant)
        if judgement.variant != best or not judgement.passed:
            session.run.summary["contributions"] = []
        if judgement.passed:
            return judgement
        search.rejected.append(
            {"knobs": variant.without(*start.knobs).knobs, "reason": judgement.reason}
        )
    return None


def _confirm(gate: Gate, timetable: _Timetable, variants: list[Variant]) -> list[Result]:
    """Fresh figures for `variants`: times from several launches, memory from one replay."""
    session, workload, facts = gate.session, gate.workload, gate.facts
    session.progress.stage("measuring memory in fresh processes")
    spare = session.left - timetable.reserve + timetable.memory.seconds
    seconds = max(0.0, min(spare, 2 * timetable.memory.seconds))
    replays = race(session, workload, facts, variants, replace(timetable.memory, seconds=seconds))
    session.progress.stage("confirming in fresh processes")
    schedule = timetable.confirm if variants[1:] else replace(timetable.confirm, launches=1)
    timed = race(session, workload, facts, variants, schedule)
    for result, replay in zip(timed, replays, strict=True):
        result.metrics = {name: m for name, m in result.metrics.items() if m.unit != "B"}
        result.metrics |= {name: m for name, m in replay.metrics.items() if m.unit == "B"}
        result.details["memory_result"] = replay.id
        if result.status == "ok" and replay.status != "ok":
            result.status, result.reason = replay.status, replay.reason
    return timed


def _conclude(
    gate: Gate,
    order: Order,
    timetable: _Timetable,
    baseline: Variant,
    winner: Judgement | None,
    cured: bool,
) -> None:
    session, run, facts = gate.session, gate.session.run, gate.facts
    results = _confirm(gate, timetable, [baseline, *([winner.variant] if winner else [])])
    before, after = results[0], results[-1]
    if before.status != "ok":
        raise TorchmedicError(
            f"{gate.workload.name} could not be measured as it is: {before.reason}",
            "give a larger --budget" if before.status == "skipped" else None,
            before.details.get("trace"),
        )
    timing = run.comparison(after.id)
    verified = {"cpu": run.machine["cpu"], "torch": facts.torch, "structure": facts.structure}
    recipe = Recipe(verified=verified | {"inputs": facts.inputs})
    won = timing and order.goal.fits(after) and order.goal.gain(before, after, timing) > 0
    if winner and timing and (won or cured):
        figures = {"speedup": timing.speedup, "low": timing.low, "high": timing.high}
        figures["error"] = winner.result.value("error")
        rounded = {key: float(f"{x:.4g}") for key, x in figures.items() if x is not None}
        recipe = Recipe(_tidy(winner.variant), recipe.verified | rounded)
        run.summary |= {"outcome": "improved" if won else "cured", "gate": winner.result.id}
    elif winner:
        reason = after.reason or "the gain did not hold in fresh processes"
        reason = reason if order.goal.fits(after) else "over --max-memory"
        knobs = winner.variant.without(*session.settings.fixed_knobs).knobs
        run.summary["rejected"].insert(0, {"knobs": knobs, "reason": reason})
        after = before
    run.summary.setdefault("outcome", "nothing")
    knobs, layers = recipe.variant.knobs, recipe.variant.layers
    run.summary["environment"] = environment(knobs, session.launcher.base_environment)
    run.recipe = {"knobs": knobs, "layers": layers, "baseline": before.id, "candidate": after.id}
    save_recipe(recipe, order.recipe)


def _tidy(variant: Variant) -> Variant:
    """Knobs in catalogue order, and no hints where nothing is rewritten."""
    rewritten = active(variant.knobs, process=False)
    return Variant(active(variant.knobs), variant.layers if rewritten else {})
