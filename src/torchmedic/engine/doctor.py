"""The main job: measure, search, verify, confirm, and write the recipe."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from torchmedic.catalog.knobs import active, environment
from torchmedic.core.errors import TorchmedicError, unknown
from torchmedic.core.recipe import Recipe, check_replaceable, save_recipe
from torchmedic.core.records import Knobs, Run, Variant, format_knobs
from torchmedic.core.units import parse_size
from torchmedic.core.workload import Workload
from torchmedic.engine.gate import Gate, Judgement
from torchmedic.engine.goal import Goal
from torchmedic.engine.probes import make_probes
from torchmedic.engine.search import Search
from torchmedic.engine.session import Session
from torchmedic.engine.settings import Options, PathLike, check_outputs, parse_settings
from torchmedic.engine.timetable import (
    DEFAULT_BUDGET,
    Timetable,
    check_budget,
    confirm,
    make_timetable,
)
from torchmedic.engine.workloads import user_workload

GOALS = ("latency", "memory")
PERMISSIONS = ("lossy", "pad", "runtime")


def doctor(
    target: str,
    inputs: Sequence[str] = (),
    *,
    goal: str = "latency",
    max_memory: str | int | None = None,
    allow: Collection[str] = (),
    tolerance: float = 2e-2,
    recipe: PathLike = "torchmedic.toml",
    **options: Unpack[Options],
) -> Run:
    """Find settings that make `target` faster or leaner, prove them, and write them to `recipe`.

    The arguments are the flags of `torchmedic doctor`.
    """
    settings = parse_settings(DEFAULT_BUDGET, **options)
    workload = user_workload(target, inputs, settings)
    if goal not in GOALS:
        raise unknown("--goal", goal, GOALS)
    words = ",".join([allow] if isinstance(allow, str) else allow).replace(",", " ").split()
    for word in set(words) - set(PERMISSIONS):
        raise unknown("--allow", word, PERMISSIONS)
    if not 0 < tolerance < 1:
        raise TorchmedicError(f"--tolerance {tolerance} is out of range", "give between 0 and 1")
    cap = None if max_memory is None else parse_size(max_memory, "--max-memory")
    check_outputs(settings.outputs | {"--recipe": Path(recipe)}, (target.rpartition(":")[0],))
    check_replaceable(Path(recipe))
    with Session("doctor", settings) as session:
        treat(session, workload, Order(Goal(goal, cap), words, tolerance, Path(recipe)))
    return session.run


@dataclass(frozen=True)
class Order:
    goal: Goal
    allow: Collection[str]
    tolerance: float
    recipe: Path


def treat(session: Session, workload: Workload, order: Order) -> None:
    run, budget = session.run, session.settings.budget or DEFAULT_BUDGET
    run.summary |= {"target": workload.name, "goal": order.goal.name, "recipe": str(order.recipe)}
    run.summary["max_memory"] = order.goal.max_memory
    check_budget(budget)
    facts = session.describe(workload)
    run.summary |= {"inputs": facts.inputs, "threads": facts.threads}
    timetable = make_timetable(session, facts, order.goal)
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


def _conclude(
    gate: Gate,
    order: Order,
    timetable: Timetable,
    baseline: Variant,
    winner: Judgement | None,
    cured: bool,
) -> None:
    session, run, facts = gate.session, gate.session.run, gate.facts
    results = confirm(gate, timetable, [baseline, *([winner.variant] if winner else [])])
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
