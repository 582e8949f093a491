"""Measures what a server's calling threads add to its memory, and what the cure leaves of that."""

from dataclasses import asdict, replace

from torchmedic.catalog.rules.thread_growth import CURE, saves
from torchmedic.core.machine import usable_cores
from torchmedic.engine.measure.contenders import Contender
from torchmedic.engine.measure.interleave import interleave
from torchmedic.engine.measure.schedule import Schedule
from torchmedic.engine.session import Session
from torchmedic.records.evidence import ThreadGrowth
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.noise import TOLERATED_SLOWDOWN
from torchmedic.records.run import Knobs, Result, Variant
from torchmedic.workloads.workload import Workload

# glibc maps a thread's first large blocks and gives them back. It keeps only the later ones.
_REQUESTS_EACH = 4
_BUDGET_SHARE = 0.1
# One thread, all threads, the cure, and the cure with fewer calls at once.
_MOST_SETUPS = 4


def thread_growth_time(session: Session, info: ModelInfo) -> float:
    """About the seconds that measuring it takes."""
    if info.callers == 1:
        return 0
    return _MOST_SETUPS * (session.launch_time + _REQUESTS_EACH * info.callers * info.mean_latency)


def measure_thread_growth(
    session: Session, workload: Workload, info: ModelInfo, baseline: Variant
) -> Knobs:
    """Writes `thread_growth` into the run's summary, where several threads call the model.

    Gives the cure if it works, unless it is clearly too slow. A search could not be trusted with
    it: its benchmarks are too short to show the growth, and it ranks by speed.
    """
    if workload.callers == 1:
        return {}
    session.progress.stage(f"measuring the memory of {workload.callers} calling threads")
    requests = min(session.settings.requests, _REQUESTS_EACH * workload.callers)
    seconds = _BUDGET_SHARE * (session.settings.budget or 0)
    schedule = Schedule("threads", seconds, fresh=True, requests=requests)

    def setup(variant: Variant, callers: int, at_once: int) -> Contender:
        load = replace(workload, callers=callers, at_once=at_once)
        contender = Contender(session, load, info, variant, schedule)
        contender.result.params |= {"callers": callers, "at_once": at_once}
        return contender

    limit, cure = usable_cores(), baseline.plus(CURE)
    setups = [
        setup(baseline, workload.callers, workload.at_once),
        setup(baseline, 1, 1),
        setup(cure, workload.callers, workload.at_once),
    ]
    if workload.at_once > limit:
        setups.append(setup(cure, workload.callers, limit))
    results = interleave(setups)
    growth, one_thread, cured, *limited = map(_growth, results)
    if growth is None or one_thread is None:
        reason = results[0].reason or results[1].reason
        session.run.notes.append(f"The memory of the calling threads was not measured: {reason}.")
        return {}
    found = ThreadGrowth(
        callers=workload.callers,
        at_once=workload.at_once,
        requests=int(results[0].value("requests") or 0),
        growth=growth,
        one_thread=one_thread,
        cured=cured,
        limit=limit,
        limited=limited[0] if limited else None,
    )
    session.run.summary["thread_growth"] = asdict(found)
    timing = session.run.comparison(results[2].id)
    too_slow = timing and timing.high and timing.high < 1 / TOLERATED_SLOWDOWN
    return dict(CURE) if saves(growth, cured) and not too_slow else {}


def _growth(result: Result) -> float | None:
    return result.value("rss_growth") if result.status == "ok" else None
