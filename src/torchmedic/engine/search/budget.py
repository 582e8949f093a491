"""How the doctor divides its budget, and the fresh confirmation that it keeps time for."""

import math
from dataclasses import dataclass, replace

from torchmedic.core.errors import TorchmedicError
from torchmedic.core.model_info import ModelInfo
from torchmedic.core.records import Result, Variant
from torchmedic.engine.measure.interleave import Schedule, least_seconds, race
from torchmedic.engine.search.goal import Goal
from torchmedic.engine.session import Session
from torchmedic.engine.verify.accuracy import AccuracyCheck

DEFAULT_BUDGET = 180.0
# No model can be loaded, searched and confirmed in less.
_LEAST_BUDGET = 15


@dataclass(frozen=True)
class Timetable:
    """The stages after the search, and the seconds to keep for them."""

    confirm: Schedule
    memory: Schedule
    reserve: float


def _too_small(budget: float, needed: float) -> TorchmedicError:
    return TorchmedicError(
        f"--budget {budget:g}s is too small to search and confirm",
        f"give at least --budget {math.ceil(needed / 10) * 10}s",
    )


def make_timetable(session: Session, info: ModelInfo, goal: Goal) -> Timetable:
    budget, launch = session.settings.budget or DEFAULT_BUDGET, 1.1 * session.launch_time
    shortest = 2 * least_seconds(info)
    # A first look, the gate, one race of the search, three launch pairs and the memory pass.
    needed = 1.15 * (session.elapsed + 4 * launch + 5 * shortest + 25 * info.latency + 3)
    if needed > 1.15 * budget:
        raise _too_small(budget, 1.1 * needed)
    seconds = max(budget / 70, shortest / 2)
    launches = min(5, max(3, int(0.4 * budget / (launch + seconds))))
    requests = session.settings.requests
    # With one shape, memory has mostly settled after a few requests.
    share = 0.2 if goal.weighs_memory else 0.1 if info.varying else 0.04
    replay = min(2.2 * requests * info.mean_latency + 1, share * budget)
    # Each launch finishes the request that it has begun, and with a long tail that is a large one.
    launch += 2 * max(0, info.mean_latency - info.latency)
    return Timetable(
        Schedule("confirm", seconds, launches, fresh=True),
        Schedule("memory", replay, fresh=True, requests=requests, largest=bool(goal.max_memory)),
        launches * (launch + seconds) + launch + replay,
    )


def check_budget(budget: float) -> None:
    if budget < _LEAST_BUDGET:
        raise _too_small(budget, 60)


def confirm(accuracy: AccuracyCheck, timetable: Timetable, variants: list[Variant]) -> list[Result]:
    """Fresh figures for `variants`: times from several launches, memory from one replay."""
    session, workload, info = accuracy.session, accuracy.workload, accuracy.info
    session.progress.stage("measuring memory in fresh processes")
    spare = session.left - timetable.reserve + timetable.memory.seconds
    # Even a late run keeps most of its replay: over a few requests, no growth would show.
    seconds = max(0.6 * timetable.memory.seconds, min(spare, 2 * timetable.memory.seconds))
    replays = race(session, workload, info, variants, replace(timetable.memory, seconds=seconds))
    session.progress.stage("confirming in fresh processes")
    schedule = timetable.confirm if variants[1:] else replace(timetable.confirm, launches=1)
    timed = race(session, workload, info, variants, schedule)
    for result, replay in zip(timed, replays, strict=True):
        result.metrics = {name: m for name, m in result.metrics.items() if m.unit != "B"}
        result.metrics |= {name: m for name, m in replay.metrics.items() if m.unit == "B"}
        result.details["memory_result"] = replay.id
        if result.status == "ok" and replay.status != "ok":
            result.status, result.reason = replay.status, replay.reason
    return timed
