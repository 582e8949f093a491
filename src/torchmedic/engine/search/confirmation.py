"""The figures that are reported: from new processes, which no decision of the search has seen."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torchmedic.engine.measure.contenders import Contender, WorkerGroup
from torchmedic.engine.measure.interleave import benchmark, interleave
from torchmedic.engine.measure.schedule import Schedule
from torchmedic.engine.search.budget import Costs
from torchmedic.records import noise
from torchmedic.records.run import Comparison, Result, Variant
from torchmedic.workloads.workload import Workload

# Only the clock or a verdict should end a confirmation.
_MOST_LAUNCHES = 1000


@dataclass(frozen=True)
class Confirmation:
    before: Result
    # `before` again, where only the baseline was measured.
    after: Result
    timing: Comparison | None


def has_verdict(timing: Comparison) -> bool:
    return timing.verdict != "inconclusive"


def confirmation_schedule(
    costs: Costs,
    seconds: float,
    settled: Callable[[Comparison], bool] = has_verdict,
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
        return decided or saves_memory or has_verdict(timing)

    session.progress.stage("confirming in new processes")
    if workers:
        costs.launch = max(costs.launch, costs.starting(sum(workers)))
    costs.make_time(costs.confirmation() - costs.launch + reserve)
    schedule = confirmation_schedule(costs, session.left - reserve, settled, serves=bool(workers))
    if len(variants) == 1:
        schedule = Schedule("confirm", schedule.seconds / 2, fresh=schedule.fresh)
    contenders = [
        WorkerGroup(session, workload, info, variant, schedule, workers[side])
        if workers
        else Contender(session, workload, info, variant, schedule)
        for side, variant in enumerate(variants)
    ]
    timed = interleave(contenders)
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
