"""From the logs of a recording to its models, each with a manifest for the workers."""

import json
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from torchmedic.records.channel import decode, encode
from torchmedic.records.recording import (
    BACKWARD,
    CALLS_LOG,
    MOST_BYTES,
    MOST_CALLS,
    NO_ROOM,
    OPTIMIZER_STEP,
    OUTSIDE_LOG,
    TIMES_LOG,
    Manifest,
    Outside,
    RecordedCall,
    RecordedModel,
    Sample,
    SavedModel,
    TimeSpent,
)


def ran_python(folder: Path) -> bool:
    return (folder / TIMES_LOG).exists()


def _events(path: Path) -> Iterator[object]:
    if not path.exists():
        return
    with path.open("rb") as log:
        for line in log:
            with suppress(json.JSONDecodeError):  # A full disk cuts a line short.
                yield decode(line)


def outside(folder: Path) -> list[Outside]:
    return list(dict.fromkeys(e for e in _events(folder / OUTSIDE_LOG) if isinstance(e, Outside)))


def read(
    folder: Path,
) -> tuple[list[RecordedModel], list[TimeSpent], list[RecordedCall], list[object]]:
    """The fields of a `Recording`, from `models` on."""
    events = list(_events(folder / CALLS_LOG))
    saved = {event.file: event for event in events if isinstance(event, SavedModel)}
    calls = [event for event in events if isinstance(event, RecordedCall)]
    entries = {call.trial for call in calls}
    found: dict[tuple[str, str], RecordedModel] = {}
    steps = []
    for call in sorted(calls, key=lambda call: call.start):
        key = call.class_name, call.structure
        if call.method == OPTIMIZER_STEP:
            steps.append(call)
        elif call.method == BACKWARD:
            if key in found:
                found[key].backward.append(call)
        elif entries.isdisjoint(call.within):
            if key not in found:
                found[key] = RecordedModel(call.class_name, *key, [])
            found[key].calls.append(call)
    # Models of one class are numbered in the order of their first calls, which does not vary.
    seen: Counter[str] = Counter()
    for model in found.values():
        seen[model.class_name] += 1
        if seen[model.class_name] > 1:
            model.name += f"-{seen[model.class_name]}"
        _write_manifest(model, saved, folder / f"{model.structure}-{seen.total()}.json")
    around = list(_events(folder / TIMES_LOG))
    times = [event for event in around if isinstance(event, TimeSpent)]
    return sorted(found.values(), key=lambda model: -model.seconds), times, steps, around


def _sample(call: RecordedCall) -> Sample:
    assert call.sample
    return call.sample


def _write_manifest(model: RecordedModel, saved: dict[str, SavedModel], path: Path) -> None:
    """Of a model that was saved in several states, the one with the most calls is measured."""
    closed = [way_in for way_in in outside(path.parent) if any(map(way_in.covers, model.calls))]
    sampled = [
        call
        for call in model.calls
        if call.sample and call.sample.model_file in saved and Path(call.sample.output).exists()
        if call.grad or not model.trains
        if not any(way_in.covers(call) for way_in in closed)
    ]
    whole = [call for call in sampled if Path(_sample(call).model_file).exists()]
    if not whole:
        problems = [f"it reaches outside its process at {way_in.line}" for way_in in closed]
        problems += [NO_ROOM] if sampled else []
        problems += [call.problem for call in model.calls if call.problem]
        model.problem = next(iter(problems), "none of its calls could be saved")
        return
    [(file, _)] = Counter(_sample(call).model_file for call in whole).most_common(1)
    calls = _within_limits([call for call in whole if _sample(call).model_file == file])
    threaded = len({(call.process, call.thread) for call in model.calls}) > len(
        {call.process for call in model.calls}
    )
    path.write_bytes(encode(Manifest(saved[file], calls, threaded)))
    model.manifest, model.python = str(path), saved[file].python
    model.structure_without_dtypes = saved[file].structure_without_dtypes


def _within_limits(calls: list[RecordedCall]) -> list[RecordedCall]:
    """Each process has kept its own sample. The first call and the extremes always stay."""
    by_size = sorted(range(len(calls)), key=lambda index: calls[index].elements)
    kept = {0, by_size[0], by_size[-1]}
    size = 0
    for index in random.Random(0).sample(by_size, len(by_size)):
        size += _sample(calls[index]).size
        if len(kept) >= MOST_CALLS or size > MOST_BYTES:
            break
        kept.add(index)
    return [calls[index] for index in sorted(kept)]
