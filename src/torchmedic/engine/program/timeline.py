"""Where a recorded program's time went, and what a faster model would make of it."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torchmedic.records.recording import Recording, TimeSpent

_LISTED_PLACES = 8
_EXIT, _WAITS = "Python's exit", "waits for other threads, processes or clients"


def covered(intervals: Iterable[tuple[float, float]]) -> float:
    """The time in which at least one of these, each a start and a length, was under way."""
    total, reached = 0.0, float("-inf")
    for start, length in sorted(intervals):
        total += max(0.0, start + length - max(start, reached))
        reached = max(reached, start + length)
    return total


def _places(times: Iterable[TimeSpent], seconds: float, on_cpu: bool) -> dict[str, float]:
    """The seconds of each place. Where processes overlap, they are scaled to fit into `seconds`."""
    spent: dict[str, float] = defaultdict(float)
    for event in times:
        for place, (wall, cpu) in event.places.items():
            spent[place] += cpu if on_cpu else wall
    scale = min(1.0, seconds / max(sum(spent.values()), 1e-9))
    return {place: scale * spent[place] for place in spent}


def _costliest(places: dict[str, float]) -> dict[str, float]:
    return dict(sorted(places.items(), key=lambda item: -item[1])[:_LISTED_PLACES])


def account(recording: Recording) -> dict[str, Any]:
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
    before = _places((t for t in recording.times if t.start < first), startup, False)
    after = _places((t for t in recording.times if t.start >= first), outside, recording.stopped)
    rest = sum(after.values())
    if not recording.stopped:
        last = max([*(t.start for t in recording.times), *(c.start + c.seconds for c in calls)])
        after[_EXIT] = max(0.0, min(outside - rest, recording.start + recording.seconds - last))
        after[_WAITS] = max(0.0, outside - sum(after.values()))
        rest = outside
    return {
        "seconds": startup + sum(in_models.values()) + outside,
        "startup": startup,
        "models": in_models,
        "rest": rest,
        "waiting": outside - rest,
        "overhead": with_overhead - sum(in_models.values()),
        "startup_places": _costliest(before),
        "rest_places": _costliest(after),
    }
