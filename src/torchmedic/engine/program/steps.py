"""What one training step of a recorded program takes, and where that time goes."""

import bisect
import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torchmedic.records.recording import RecordedCall, Recording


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
