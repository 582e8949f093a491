"""Works out what a set of probes covers, and whether comparing their outputs proves anything."""

from collections.abc import Sequence

from torchmedic.records.coverage import Unverified
from torchmedic.records.protocol.verify import OriginalRun, OutputSummary
from torchmedic.workloads.shapes import InputSpec

# Of the largest output. If the input moves less, a tenth of its effect can hide in the rounding.
_LEAST_RESPONSE = 1e-3


def why_unverified(runs: Sequence[OriginalRun]) -> Unverified | None:
    """None if some output follows the input, so that a wrong variant would show in it."""
    if not runs:
        return "no-reference"
    outputs: dict[str, list[OutputSummary]] = {}
    for run in runs:
        for path, summary in run.outputs.items():
            outputs.setdefault(path, []).append(summary)
    always_empty = any(all(summary.empty for summary in seen) for seen in outputs.values())
    for seen in outputs.values():
        if len(runs) == 1:
            responds = not seen[0].empty and not seen[0].uniform
        else:
            responds = _varies(seen) or len(seen) < len(runs)
        # Beside an empty list of detections, a count or an image size proves nothing.
        if responds and (seen[0].floating or not always_empty):
            return None
    return "empty" if always_empty or not outputs else "constant"


def _varies(seen: Sequence[OutputSummary]) -> bool:
    if len({summary.checksum for summary in seen}) == 1:
        return False
    samples = [summary.sample for summary in seen]
    if not samples[0] or len(set(map(len, samples))) > 1:
        return True
    spreads = [max(values) - min(values) for values in zip(*samples, strict=True)]
    scales = [summary.scale for summary in seen]
    return max(max(scales) - min(scales), *spreads) > _LEAST_RESPONSE * max(scales)


def is_empty(run: OriginalRun) -> bool:
    floats = [summary for summary in run.outputs.values() if summary.floating]
    return all(summary.empty for summary in floats or run.outputs.values())


def equal_ranges(specs: Sequence[InputSpec]) -> list[list[list[int]]]:
    """The groups of [input, dimension] that vary within one and the same range."""
    groups: dict[range, list[list[int]]] = {}
    for number, spec in enumerate(specs):
        for dim, sizes in enumerate(spec.sizes):
            if len(sizes) > 1:
                groups.setdefault(sizes, []).append([number, dim])
    return [group for group in groups.values() if len(group) > 1]


def tied_dimensions(
    specs: Sequence[InputSpec], runs: Sequence[OriginalRun]
) -> list[list[list[int]]]:
    """Those of `equal_ranges` that no run has at unequal sizes."""
    tied = []
    for group in equal_ranges(specs):
        by_sizes: dict[tuple[int | None, ...], list[list[int]]] = {}
        for number, dim in group:
            shapes = [run.shapes[number] for run in runs]
            sizes = tuple(shape[dim] if shape else None for shape in shapes)
            by_sizes.setdefault(sizes, []).append([number, dim])
        tied += [places for places in by_sizes.values() if len(places) > 1]
    return tied
