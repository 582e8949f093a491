"""Where a recorded program's time went, in all and in a step, and what a recipe would save."""

import bisect
import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torchmedic.engine.program.places import Places, label
from torchmedic.records.program import Place
from torchmedic.records.recording import DEBUGGING, LIBRARIES, RecordedCall, Recording
from torchmedic.records.run import Run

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


def typical_step(recording: Recording) -> dict[str, Any] | None:
    """Seconds, without what recording took. None unless an optimizer took two steps.

    A step lasts from the end of one `optimizer.step()` to the end of the next, for the optimizer
    that took the most. These are means over the middle half of the steps by length, which leaves
    out those that also evaluate or save.
    """
    by_optimizer = defaultdict(list)
    for step in recording.optimizer_steps:
        if step.count == 1:
            by_optimizer[step.process, step.structure].append(step)
    steps = max(by_optimizer.values(), key=len, default=[])
    if len(steps) < 2 or not any(model.trains for model in recording.models):
        return None
    ends = [step.start + step.seconds for step in steps]

    def in_each_step(calls: Iterable[RecordedCall], field: str = "seconds") -> list[float]:
        sums = [0.0] * (len(ends) - 1)
        for call in calls:
            if call.process == steps[0].process and ends[0] <= call.start < ends[-1]:
                sums[bisect.bisect(ends, call.start) - 1] += getattr(call, field)
        return sums

    overheads = in_each_step((c for model in recording.models for c in model.calls), "overhead")
    lengths = [
        end - start - overhead
        for (start, end), overhead in zip(itertools.pairwise(ends), overheads, strict=True)
    ]
    quarter = len(lengths) // 4
    middle = sorted(range(len(lengths)), key=lengths.__getitem__)[quarter : len(lengths) - quarter]

    def typical(values: list[float]) -> float:
        return statistics.fmean(values[index] for index in middle)

    return {
        "count": len(steps),
        "seconds": typical(lengths),
        "forward": {m.name: typical(in_each_step(m.calls)) for m in recording.models},
        "backward": {m.name: typical(in_each_step(m.backward)) for m in recording.models},
        "optimizer": typical(in_each_step(recording.optimizer_steps)),
    }


def estimate(run: Run, launch: float = 0.0) -> dict[str, float] | None:
    """Seconds `before` and `after`, of which `setup` is for making graphs, and the speed-up.

    `launch` is what `torchmedic run` itself takes to start, and is a part of `setup`.
    For a program that trains, `step` is the seconds of one step under the recipe.
    Of a program that had to be stopped, only the work between its waits counts. None where no
    model's change of speed could be told from noise, or where it is that of a group of workers.
    """
    program = run.summary["program"]
    time = program["time"]
    before = time["rest"] + sum(time["models"].values())
    if not program["stopped"]:
        before += time["startup"]
    saved, setup = dict.fromkeys(("speedup", "low", "high"), 0.0), 0.0
    if not program["stopped"]:
        setup += launch
    step, saved_in_a_step = program.get("step"), 0.0
    for name, facts in program["models"].items():
        own = facts.get("run", {})
        timing = own and run.comparison(own["recipe"]["candidate"])
        if not timing or "workers" in own["summary"]:
            continue
        if not program["stopped"]:
            setup += run.result(timing.candidate).value("setup_time") or 0.0
        if timing.verdict == "inconclusive":
            continue
        for key in saved:
            saved[key] += time["models"][name] * (1 - 1 / (getattr(timing, key) or timing.speedup))
        if step:
            in_model = step["forward"][name] + step["backward"][name]
            saved_in_a_step += in_model * (1 - 1 / timing.speedup)
    if not saved["speedup"]:
        return None
    figures = {"before": before, "after": before - saved["speedup"] + setup, "setup": setup}
    if step:
        figures["step"] = step["seconds"] - saved_in_a_step
    return figures | {key: before / (before - seconds + setup) for key, seconds in saved.items()}
