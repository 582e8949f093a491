"""The main job: measure, search, verify, confirm, and write the recipe."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from torchmedic.catalog.knobs import active, environment
from torchmedic.catalog.recipe import Recipe, check_replaceable, save_recipe
from torchmedic.commands.outputs import open_session
from torchmedic.core.errors import TorchmedicError, unknown
from torchmedic.core.records import Knobs, Result, Run, Variant, format_knobs
from torchmedic.core.units import parse_size, parse_time
from torchmedic.core.workload import Workload
from torchmedic.engine.diagnosis import Diagnosis
from torchmedic.engine.search.budget import (
    DEFAULT_BUDGET,
    check_budget,
    confirm,
    make_timetable,
)
from torchmedic.engine.search.goal import Goal
from torchmedic.engine.search.search import Search
from torchmedic.engine.search.serving import Service
from torchmedic.engine.session import Session
from torchmedic.engine.settings import Options, PathLike, check_outputs, parse_settings
from torchmedic.engine.verify.accuracy import AccuracyCheck, AccuracyReport
from torchmedic.engine.verify.probes import make_probes
from torchmedic.engine.workloads import user_workload

GOALS = ("latency", "memory", "throughput")
PERMISSIONS = ("lossy", "pad", "runtime")
_MOST_WORKERS = 1024


def doctor(
    target: str,
    inputs: Sequence[str] = (),
    *,
    goal: str = "latency",
    max_memory: str | int | None = None,
    max_latency: str | float | None = None,
    workers: int | None = None,
    allow: Collection[str] = (),
    tolerance: float = 2e-2,
    recipe: PathLike = "torchmedic.toml",
    trace: PathLike | None = None,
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
    if isinstance(max_latency, str) and max_latency.strip()[-1:].isdigit():
        raise TorchmedicError(f"--max-latency {max_latency!r} has no unit", "write 50ms or 2s")
    slowest = None if max_latency is None else parse_time(max_latency, "--max-latency")
    if workers is not None and (type(workers) is not int or not 1 <= workers <= _MOST_WORKERS):
        raise TorchmedicError(
            f"--workers {workers!r} is out of range", f"give 1 to {_MOST_WORKERS}"
        )
    workers = workers or (1 if goal == "throughput" else None)
    trace_path = None if trace is None else Path(trace)
    order = Order(Goal(goal, cap, slowest), words, tolerance, Path(recipe), workers, trace_path)
    outputs = {"--recipe": order.recipe, "--trace": order.trace}
    check_outputs(settings.outputs | outputs, (target.rpartition(":")[0],))
    check_replaceable(Path(recipe))
    from torchmedic.commands.doctor_cluster import treat_each_kind  # It calls treat.

    with open_session("doctor", settings, outputs) as session:
        (treat_each_kind if settings.cluster else treat)(session, workload, order)
    return session.run


@dataclass(frozen=True)
class Order:
    goal: Goal
    allow: Collection[str]
    tolerance: float
    recipe: Path
    # Set where workers are to be run side by side.
    workers: int | None = None
    trace: Path | None = None


def treat(session: Session, workload: Workload, order: Order) -> None:
    run, budget = session.run, session.settings.budget or DEFAULT_BUDGET
    run.summary |= {"target": workload.name, "goal": order.goal.name, "recipe": str(order.recipe)}
    run.summary |= {"max_memory": order.goal.max_memory, "max_latency": order.goal.max_latency}
    check_budget(budget)
    info = session.describe(workload)
    run.summary |= {"inputs": info.inputs, "threads": info.threads}
    timetable = make_timetable(session, info, order.goal)
    service = Service(session, workload, info, order.goal, order.workers) if order.workers else None
    probes = make_probes(session, workload, info, budget / 12)
    accuracy = AccuracyCheck(session, workload, info, probes, order.tolerance)
    baseline = Variant(session.settings.fixed_knobs, info.layers)
    diagnosis = Diagnosis(session, workload, info)
    diagnosis.observe("before", baseline)
    winner, cured = None, False
    if probes:
        began = session.clock()
        start, cured = _sound_start(accuracy, baseline)
        reserve = service.reserve + timetable.memory.seconds if service else timetable.reserve
        # The last gate costs about what this one did, and has the large probe too.
        reserve += diagnosis.reserve + session.clock() - began
        reserve += sum(probe.seconds for probe in probes if probe.size == "large")
        start = start.plus(service.search_knobs if service else {})
        winner = _search(accuracy, order, start, diagnosis, session.left - reserve)
        winner = service.choose(accuracy, baseline, winner) if service else winner
    else:
        run.summary["outcome"] = "unverifiable"
    variants = [baseline]
    if winner:
        variants.append(winner.variant)
        diagnosis.observe("after", winner.variant)
    if service:
        results = service.confirm(timetable.memory, variants)
    else:
        results = confirm(accuracy, timetable, variants)
    _conclude(accuracy, order, results, winner, cured)
    diagnosis.conclude()
    if order.trace:
        diagnosis.write_trace(order.trace)


def _sound_start(accuracy: AccuracyCheck, baseline: Variant) -> tuple[Variant, bool]:
    """Where the search starts, and whether that had to cure a baseline that is itself wrong."""
    session = accuracy.session
    session.progress.stage("checking the model as it is")
    checked = accuracy.judge(
        baseline, [probe for probe in accuracy.probes if probe.size != "large"]
    )
    accuracy.report(checked)
    session.run.summary["baseline_gate"] = checked.result.id
    if not checked.faults:
        return baseline, False
    cures: list[Knobs] = [{"fastpath": "off"}, {"onednn": "off"}]
    for cure in cures:
        if accuracy.judge(baseline.plus(cure)).passed:
            path = "torch's transformer fast path" if "fastpath" in cure else "oneDNN"
            for finding in session.run.findings:
                if finding.rule == "wrong-result":
                    finding.message += (
                        f"; the fault is in {path}, and {format_knobs(cure)} cures it"
                    )
            return baseline.plus(cure), True
    return baseline, False


def _search(
    accuracy: AccuracyCheck, order: Order, start: Variant, diagnosis: Diagnosis, seconds: float
) -> AccuracyReport | None:
    """The best variant, once it has passed on every probe."""
    session = accuracy.session
    search = Search(accuracy, order.goal, start, order.allow, session.clock() + seconds)
    session.run.summary |= {"rejected": search.rejected, "also": search.forbidden_gains}
    hints = diagnosis.hints(start.knobs, order.goal)
    best = search.run(hints, diagnosis.urgent)
    session.run.summary |= {"contributions": search.contributions, "untried": search.untried}
    for variant in [best, *(earlier for earlier in search.earlier if earlier != best)][:3]:
        if variant.knobs == session.settings.fixed_knobs:
            break
        session.progress.stage("verifying the best variant on every probe")
        checked = accuracy.admit(variant)
        if checked.variant != best or not checked.passed:
            session.run.summary["contributions"] = []
        if checked.passed:
            return checked
        search.rejected.append(
            {"knobs": variant.without(*start.knobs).knobs, "reason": checked.reason}
        )
    return None


def _conclude(
    accuracy: AccuracyCheck,
    order: Order,
    results: list[Result],
    winner: AccuracyReport | None,
    cured: bool,
) -> None:
    session, run, info = accuracy.session, accuracy.session.run, accuracy.info
    before, after = results[0], results[-1]
    if before.status != "ok":
        raise TorchmedicError(
            f"{accuracy.workload.name} could not be measured as it is: {before.reason}",
            "give a larger --budget" if before.status == "skipped" else None,
            before.details.get("trace"),
        )
    timing = run.comparison(after.id)
    verified = {"cpu": run.machine["cpu"], "torch": info.torch, "structure": info.structure}
    recipe = Recipe(verified=verified | {"inputs": info.inputs})
    won = timing and order.goal.fits(after) and order.goal.gain(before, after, timing) > 0
    if winner and timing and (won or cured):
        figures = {"speedup": timing.speedup, "low": timing.low, "high": timing.high}
        figures["error"] = winner.result.value("error")
        rounded = {key: float(f"{x:.4g}") for key, x in figures.items() if x is not None}
        rounded |= {"workers": after.params["workers"]} if order.workers else {}
        recipe = Recipe(_tidy(winner.variant), recipe.verified | rounded)
        run.summary |= {"outcome": "improved" if won else "cured", "gate": winner.result.id}
    elif winner:
        reason = after.reason or "the gain did not hold in fresh processes"
        reason = reason if order.goal.fits(after) else order.goal.breach(after)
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
