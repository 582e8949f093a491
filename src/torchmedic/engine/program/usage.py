"""How a recorded program uses its models, and from that what the rules on whole programs judge."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torchmedic.core.machine import usable_cores
from torchmedic.engine.program import source, timeline
from torchmedic.engine.program.places import Places, user_line
from torchmedic.engine.program.timeline import covered
from torchmedic.engine.settings import MAX_CALLERS
from torchmedic.records import noise
from torchmedic.records.program import KeptGraphs, Program, Replays, Usage
from torchmedic.records.recording import (
    IMPORTS,
    Births,
    Frame,
    Holder,
    Overwritten,
    RecordedCall,
    RecordedModel,
    Recording,
    Setting,
)


def program_of(recording: Recording, replays: Mapping[str, Replays]) -> Program:
    time, places = timeline.account(recording)
    stacks, namer = recording.stacks, Places(recording)
    seconds = time["seconds"] - time["waiting"]
    fixed = sum(place.seconds for place in places if place.call in (IMPORTS, timeline.EXIT))
    settings = {each.topic: user_line(stacks[each.stack]) for each in recording.all(Setting)}
    files = [f.file for m in recording.models for f in _usual_stack(recording, m) if f.is_users]
    settings["use_cache"] = max((source.mention(file, "use_cache") for file in files), default="")
    return Program(
        seconds,
        seconds - fixed,
        max(call.memory for model in recording.models for call in model.calls),
        usable_cores(),
        [
            _usage(recording, model, time["models"][model.name], replays.get(model.name, Replays()))
            for model in recording.models
        ],
        places,
        [
            namer.of(stack, load.share * spent, origin=user_line(stacks[load.stack]))
            for load in recording.all(Overwritten)
            if load.start < recording.start + time["startup"]
            for stack, spent in load.places.items()
        ],
        settings,
        _kept_graphs(recording),
    )


def _usual_stack(recording: Recording, model: RecordedModel) -> list[Frame]:
    [(stack, _)] = Counter(call.stack for call in model.calls).most_common(1)
    return recording.stacks[stack]


def is_independent(recording: Recording, model: RecordedModel) -> bool:
    """In training, each call needs the weights that the last one led to."""
    return not model.trains and source.calls_are_independent(_usual_stack(recording, model))


def optimizer_steps(recording: Recording, model: RecordedModel) -> list[RecordedCall]:
    """The slowest first. An optimizer does not say whose weights it has, so these are all."""
    steps = recording.optimizer_steps if model.trains else []
    return sorted(steps, key=lambda step: -step.seconds)


def _usage(recording: Recording, model: RecordedModel, seconds: float, replays: Replays) -> Usage:
    births = next((b.stacks for b in recording.all(Births) if b.structure == model.structure), {})
    loads = [(call.process, call.weights) for call in model.calls if call.weights]
    forward = sum(call.seconds for call in model.calls)
    debugged = sum(call.seconds for call in model.calls if call.tools)
    trained = sum(each.trains for each in recording.models)
    return Usage(
        model.name,
        user_line(_usual_stack(recording, model)),
        model.count,
        seconds,
        seconds * forward / model.seconds,
        {module: user_line(recording.stacks[stack]) for module, stack in births.items()},
        0 if model.trains else len(loads) - len(set(loads)),
        sorted({tool for call in model.calls for tool in call.tools}),
        seconds * debugged / forward,
        model.threads,
        sum(step.seconds for step in optimizer_steps(recording, model)) / max(1, trained),
        replays,
    )


def _calls_of_largest_process(recording: Recording) -> list[RecordedCall]:
    calls = [call for model in recording.models for call in model.calls]
    process = max(calls, key=lambda call: call.memory).process
    return sorted((call for call in calls if call.process == process), key=lambda call: call.start)


def memory_of(recording: Recording) -> dict[str, Any] | None:
    """Resident bytes after the `first` call and at the `peak`, and whether that `levels_off`."""
    curve = [call.memory for call in _calls_of_largest_process(recording)]
    if not curve[0]:
        return None
    return {"first": curve[0], "peak": max(curve), "levels_off": noise.levels_off(curve, curve[0])}


def _at_rest(calls: Sequence[RecordedCall], passes: list[RecordedCall]) -> Iterator[RecordedCall]:
    """Without the calls that add to a graph which the next backward pass needs, as in an RNN."""
    starts, begun = [backward.start for backward in passes], set()
    for call in calls:
        following = bisect.bisect(starts, call.start)
        if following not in begun:
            yield call
        if following < len(passes) and passes[following].since <= call.start:
            begun.add(following)


def _kept_graphs(recording: Recording) -> KeptGraphs | None:
    """The largest rise in the number of graphs."""
    calls = _calls_of_largest_process(recording)
    passes = [b for m in recording.models for b in m.backward if b.process == calls[0].process]
    low = first = last = calls[0]
    for call in _at_rest(calls, sorted(passes, key=lambda backward: backward.start)):
        if call.graphs < low.graphs:
            low = call
        if call.graphs - low.graphs > last.graphs - first.graphs:
            first, last = low, call
    if last is first:
        return None
    line, name = user_line(recording.stacks[last.stack]), ""
    stacks = {call.stack for call in calls if first.start < call.start <= last.start}
    for holder in [holder for holder in recording.all(Holder) if holder.stack in stacks][-1:]:
        frame = next(f for f in recording.stacks[holder.stack] if f.function == holder.function)
        words = reversed(holder.name.split("."))
        lines = (source.mention(frame.file, word, frame.line) for word in words)
        line, name = next(filter(None, lines), line), holder.name
    return KeptGraphs(last.graphs - first.graphs, last.memory - first.memory, line, name)


class Load(NamedTuple):
    # Within one process.
    callers: int
    at_once: int
    # The processes that are in the model at the same time.
    workers: int


def _busy(calls: Sequence[RecordedCall]) -> float:
    return covered((call.start, call.seconds + call.overhead) for call in calls)


def _callers(calls: Sequence[RecordedCall]) -> int:
    """A server may start a thread for each request. Only those that live together count."""
    return min(len({call.thread for call in calls}), max(call.live_threads for call in calls))


def load_of(model: RecordedModel) -> Load:
    """`at_once` and `workers` are means over the time in which any call ran."""
    by_process = defaultdict(list)
    for call in model.calls:
        by_process[call.process].append(call)
    callers = min(MAX_CALLERS, max(map(_callers, by_process.values())))
    busy = sum(map(_busy, by_process.values()))
    in_calls = sum(call.seconds for call in model.calls)
    at_once = min(callers, max(1, round(in_calls / busy)))
    return Load(callers, at_once, round(busy / _busy(model.calls)))
