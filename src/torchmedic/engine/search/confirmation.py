"""The figures that are reported, and the outcome and the recipe that follow from them.

They come from new processes, which no decision of the search has seen.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torchmedic.catalog.knobs import active, environment
from torchmedic.catalog.knobs.graph import DEFAULTS
from torchmedic.catalog.recipe import Recipe
from torchmedic.engine.measure.contenders import WorkerGroup
from torchmedic.engine.measure.interleave import benchmark, interleave
from torchmedic.engine.measure.schedule import Schedule
from torchmedic.engine.search.budget import Costs
from torchmedic.engine.search.state import rejection
from torchmedic.engine.verify.accuracy import AccuracyReport
from torchmedic.records import noise
from torchmedic.records.goal import Goal
from torchmedic.records.run import Comparison, Knobs, Result, Variant
from torchmedic.records.summary import Rejection
from torchmedic.workloads.workload import Workload

# Only the clock or a verdict should end a confirmation.
_MOST_LAUNCHES = 1000


@dataclass(frozen=True)
class Confirmation:
    before: Result
    # `before` again, where only the baseline was measured.
    after: Result
    timing: Comparison | None


def _has_verdict(timing: Comparison) -> bool:
    return timing.verdict != "inconclusive"


def confirmation_schedule(
    costs: Costs,
    seconds: float,
    settled: Callable[[Comparison], bool] = _has_verdict,
    serves: bool = False,
) -> Schedule:
    """Launches go on until the answer is `settled`, or until `seconds` are spent.

    Workers are forks where importing torch for each would leave too few launches.
    """
    fresh = serves or noise.FIRST_LOOK * (costs.launch + costs.least_timing) < seconds
    start = costs.launch if fresh else 2 * costs.fork
    # A launch is dear, so it is used.
    wanted = max(2 * costs.timing, start / 2)
    timing = max(costs.least_timing, min(0.9 * (seconds / noise.FIRST_LOOK - start), wanted))
    return Schedule(
        "confirm", timing, _MOST_LAUNCHES, fresh, settled=settled, total_seconds=seconds
    )


def confirm(
    costs: Costs,
    workload: Workload,
    variants: Sequence[Variant],
    reserve: float = 0,
    workers: Sequence[int] = (),
    decided: bool = False,
) -> Confirmation:
    """Measure the baseline and perhaps a winner: memory in one replay, and time over launches.

    `reserve` is the time to leave of the budget. With `workers`, each variant is timed as a group
    of that many. `decided` says that the winner is kept whatever its speed.
    """
    session, info = costs.session, costs.info
    costs.make_time(costs.confirmation())
    replays = _replay(costs, workload, variants)
    if any(replay.status != "ok" for replay in replays):
        return Confirmation(replays[0], replays[-1], None)

    def settled(timing: Comparison) -> bool:
        saves_memory = costs.goal.prefers(replays[0], replays[-1], timing, faster=False)
        return decided or saves_memory or _has_verdict(timing)

    session.progress.stage("confirming in new processes")
    if workers:
        costs.launch = max(costs.launch, costs.starting(sum(workers)))
    costs.make_time(costs.confirmation() - costs.launch + reserve)
    schedule = confirmation_schedule(costs, session.left - reserve, settled, serves=bool(workers))
    if len(variants) == 1:
        schedule = Schedule("confirm", schedule.seconds / 2, fresh=schedule.fresh)
    if workers:
        sides = zip(variants, workers, strict=False)
        timed = interleave([WorkerGroup(session, workload, info, v, schedule, n) for v, n in sides])
    else:
        timed = benchmark(session, workload, info, variants, schedule)
    for result, replay in zip(timed, replays, strict=True):
        # Only a replay's resident memory counts: a timed worker has also made untimed calls.
        result.metrics.pop("live_growth", None)
        result.metrics |= {name: m for name, m in replay.metrics.items() if m.unit == "B"}
        result.details |= {"memory_result": replay.id, "forked": not schedule.fresh}
    return Confirmation(timed[0], timed[-1], session.run.comparison(timed[-1].id))


def _replay(costs: Costs, workload: Workload, variants: Sequence[Variant]) -> list[Result]:
    session = costs.session
    session.progress.stage("measuring memory in fresh processes")
    schedule = Schedule(
        "memory",
        costs.replay(),
        fresh=True,
        requests=session.settings.requests,
        largest=costs.goal.max_memory is not None,
    )
    began = session.clock()
    replays = benchmark(session, workload, costs.info, variants, schedule)
    if len(variants) > 1 and all(replay.status == "ok" for replay in replays):
        timed = sum(sum(replay.samples["blocks"][0]) for replay in replays)
        costs.launch = session.clock() - began - timed + 2 * costs.info.latency
    return replays


def objection(goal: Goal, knobs: Knobs, confirmed: Confirmation, cures: bool) -> Rejection | None:
    """Why the winner with these `knobs` may not be the recipe; None if it may."""
    before, after, timing = confirmed.before, confirmed.after, confirmed.timing
    if after.status != "ok" or timing is None:
        return rejection(knobs, "failed", f"in a fresh process, it {after.reason}")
    if cures:
        return None
    if not goal.fits(after):
        return rejection(knobs, "over-limit", goal.breach(after), timing)
    if goal.prefers(before, after, timing, faster=timing.verdict == "faster"):
        return None
    if timing.verdict == "faster":
        return rejection(knobs, "more-memory", "needs more memory", timing)
    # Noise widens the interval of a large gain, or of one that `run` has anyway, and no more.
    is_likely = timing.speedup > noise.BEYOND_LUCK or (
        DEFAULTS.items() <= knobs.items() and noise.may_be_faster(timing)
    )
    if is_likely and goal.prefers(before, after, timing, faster=True):
        return None
    if timing.high is None or timing.high > 1 + noise.MARGIN:
        return rejection(knobs, "inconclusive", "its gain could not be told from noise", timing)
    return rejection(knobs, "not-confirmed", "the gain did not hold in new processes", timing)


def is_open(goal: Goal, confirmed: Confirmation) -> bool:
    """Whether a winner has shown neither its speed nor a saving."""
    before, after, timing = confirmed.before, confirmed.after, confirmed.timing
    assert timing
    return timing.verdict == "inconclusive" and not goal.prefers(before, after, timing, False)


def record_inconclusive(costs: Costs, knobs: Knobs, confirmed: Confirmation) -> None:
    assert confirmed.timing
    budget = costs.budget_to_settle(noise.launches_to_settle(confirmed.timing))
    summary = costs.session.run.summary
    summary["outcome"] = "inconclusive"
    summary["inconclusive"] = {"knobs": knobs, "budget": budget} | vars(confirmed.timing)


def make_recipe(costs: Costs, confirmed: Confirmation, winner: AccuracyReport | None) -> Recipe:
    """Also records it in the run. With no `winner`, it leaves the model as it is."""
    session, info, run = costs.session, costs.info, costs.session.run
    verified: dict[str, Any] = {"cpu": run.machine["cpu"], "torch": info.torch}
    verified |= {"structure": info.structure, "inputs": info.inputs}
    if session.settings.call not in (None, "forward"):
        verified["calls"] = info.methods
    if info.train:
        verified["train"] = True
    if info.callers > 1:
        verified["callers"] = info.callers
    if tied := run.summary.get("coverage", {}).get("tied"):
        verified["tied"] = tied
    variant, after = Variant(), confirmed.before
    if winner and (timing := confirmed.timing):
        figures = {"speedup": timing.speedup, "low": timing.low, "high": timing.high}
        figures["error"] = winner.result.value("error")
        verified |= {key: float(f"{x:.4g}") for key, x in figures.items() if x is not None}
        variant, after = _tidy(winner.variant, info.train), confirmed.after
        if "workers" in after.params:
            verified["workers"] = after.params["workers"]
        run.summary["gate"] = winner.result.id
    run.summary["environment"] = environment(variant.knobs, session.launcher.base_environment)
    run.recipe = vars(variant) | {"baseline": confirmed.before.id, "candidate": after.id}
    return Recipe(variant, {} if run.summary["outcome"] == "unverifiable" else verified)


def _tidy(variant: Variant, train: bool) -> Variant:
    """Knobs in catalogue order, and no hint that a graph does not read."""
    knobs, layers = active(variant.knobs), dict(variant.layers)
    if not (train or "runtime" in knobs):
        root = {key: hint for key, hint in layers.pop("", {}).items() if key != "output_order"}
        layers |= {"": root} if root else {}
    return Variant(knobs, layers if active(knobs, process=False) else {})
