"""Where a recorded program's time went, and what a faster model would make of it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torchmedic.engine.program.places import Places, label
from torchmedic.records.program import Place
from torchmedic.records.recording import DEBUGGING, LIBRARIES, Recording

_LISTED_PLACES = 8
EXIT, _WAITS = "Python's exit", "waits for other threads, processes or clients"


def covered(intervals: Iterable[tuple[float, float]]) -> float:
    """The time in which at least one of these, each a start and a length, was under way."""
    total, reached = 0.0, float("-inf")
    for start, length in sorted(intervals):
        total += max(0.0, start + length - max(start, reached))
        reached = max(reached, start + length)
    return total


def _places(recording: Recording, first: float, startup: bool, seconds: float) -> list[Place]:
    """Where processes overlap, the times are scaled to fit into `seconds`.

    A loader's workers and tracing hooks run beside or within what is counted, and are left as is.
    """
    spent: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for event in recording.times:
        for stack, (wall, cpu) in event.places.items() if (event.start < first) == startup else ():
            spent[stack][0] += wall
            spent[stack][1] += cpu
    namer, places = Places(recording), []
    for stack, (wall, cpu) in spent.items():
        place = namer.of(stack, wall, startup=startup)
        # A server, or a library's own process, may be waiting in a way that we do not know.
        may_wait = place.call == LIBRARIES or (recording.stopped and not startup)
        places.append(
            replace(place, seconds=cpu) if may_wait and "loading" not in place.activities else place
        )
    scale = min(1.0, seconds / max(_total(places), 1e-9))
    return [replace(p, seconds=scale * p.seconds) if _counts(p) else p for p in places]


def _counts(place: Place) -> bool:
    return place.call != DEBUGGING and "in a worker" not in place.activities


def _total(places: Iterable[Place]) -> float:
    return sum(place.seconds for place in places if _counts(place))


def _costliest(places: Iterable[Place]) -> dict[str, float]:
    spent: dict[str, float] = defaultdict(float)
    for place in filter(_counts, places):
        spent[label(place)] += place.seconds
    return dict(sorted(spent.items(), key=lambda item: -item[1])[:_LISTED_PLACES])


def account(recording: Recording) -> tuple[dict[str, Any], list[Place]]:
    """Seconds on the clock, without what recording took. The parts add up to `seconds`.

    Calls that overlap share the time in which they ran. A program that had to be stopped waits
    for its requests, and that time is `waiting` and no part of `rest`.
    """
    calls = [call for model in recording.models for call in (*model.calls, *model.backward)]
    first = min(call.start for call in calls)
    with_overhead = covered((call.start, call.seconds + call.overhead) for call in calls)
    scale = with_overhead / sum(call.seconds + call.overhead for call in calls)
    in_models = {model.name: scale * model.seconds for model in recording.models}
    startup = first - recording.start
    outside = max(0.0, recording.seconds - startup - with_overhead)
    before, after = (
        _places(recording, first, True, startup),
        _places(recording, first, False, outside),
    )
    rest = _total(after)
    if not recording.stopped:
        last = max([*(t.start for t in recording.times), *(c.start + c.seconds for c in calls)])
        ending = max(0.0, min(outside - rest, recording.start + recording.seconds - last))
        after += [Place(ending, call=EXIT), Place(max(0.0, outside - rest - ending), call=_WAITS)]
        rest = outside
    time = {
        "seconds": startup + sum(in_models.values()) + outside,
        "startup": startup,
        "models": in_models,
        "rest": rest,
        "waiting": outside - rest,
        "overhead": with_overhead - sum(in_models.values()),
        "startup_places": _costliest(before),
        "rest_places": _costliest(after),
    }
    return time, before + after
