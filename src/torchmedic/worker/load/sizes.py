"""Finds a size within the `--input` ranges that the model refuses, and ranges that it takes."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from torchmedic.core.errors import TorchmedicError
from torchmedic.worker.failures import running_module, summarise
from torchmedic.worker.load.requests import Drawn
from torchmedic.worker.state import State
from torchmedic.workloads.shapes import InputSpec, parse_input

# How many steps above its smallest size a range is tried. Each doubling meets one more stride.
_OFFSETS = (1, 2, 3, 4, 8, 16)
# Strides of networks first, then sizes of patches and windows.
_STEPS = (1, 2, 4, 8, 16, 32, 64, 128, 3, 5, 6, 7, 10, 12, 14, 20, 24, 28, 56, 160, 256, 320)
# Every run with a range pays for the check. Only one that is about to fail pays for the advice.
_CHECK_SECONDS, _ADVICE_SECONDS = 1.0, 20.0

# A size for each range. Equal ranges always get the same one.
Choice = Mapping[range, int]


class _Trials:
    def __init__(self, state: State, requests: Drawn) -> None:
        self._state, self._requests = state, requests
        every = (sizes for spec in requests.specs for sizes in spec.sizes)
        self.ranges = [sizes for sizes in dict.fromkeys(every) if len(sizes) > 1]
        self.deadline = time.perf_counter() + _CHECK_SECONDS

    @property
    def out_of_time(self) -> bool:
        return time.perf_counter() > self.deadline

    def shapes(self, choice: Choice) -> list[list[int]]:
        specs = self._requests.specs
        return [[choice.get(sizes, sizes[0]) for sizes in spec.sizes] for spec in specs]

    def refusal(self, choice: Choice) -> Exception | None:
        request = self._requests.at(self.shapes(choice))
        try:
            with torch.inference_mode():
                request.to(self._state.original)
        except Exception as error:
            return error
        return None

    def accepts(self, choice: Choice) -> bool:
        return not self.out_of_time and self.refusal(choice) is None


def check_sizes(state: State) -> None:
    """Raise the user's error if some of the smallest sizes work and others do not."""
    requests = state.requests
    if not isinstance(requests, Drawn) or requests.log or not requests.varying:
        return
    trials = _Trials(state, requests)
    for offset in (0, *_OFFSETS):
        choice = {sizes: sizes[min(offset, len(sizes) - 1)] for sizes in trials.ranges}
        if error := trials.refusal(choice):
            break
        if offset and (trials.out_of_time or all(offset >= len(r) - 1 for r in trials.ranges)):
            return
    else:
        return

    trials.deadline = time.perf_counter() + _ADVICE_SECONDS
    lows = next((lows for lows in _starts(trials.ranges) if trials.accepts(lows)), None)
    if lows is None:
        return  # No size fits, so the cause is another, which the first real call will name.
    given = [parse_input(text) for text in state.workload.inputs] or requests.specs
    shapes = ", ".join("x".join(map(str, shape)) for shape in trials.shapes(choice))
    module = running_module(error, state)
    cause = f"{module} raised {summarise(error)}" if module else summarise(error)
    hint = "narrow the ranges, or give them a step, as in 96..384/32 for 96, 128, 160 and so on"
    better = {sizes: _fitting(trials, sizes, lows) for sizes in trials.ranges}
    found = {sizes: new for sizes, new in better.items() if new is not None}
    if len(found) == len(better) and any(new != sizes for sizes, new in found.items()):
        flags = _flags([_with_ranges(spec, found) for spec in given])
        stepped = any(new.step > 1 for new in found.values())
        hint = f"write {flags}" + (", where /N is the step between sizes" if stepped else "")
    raise TorchmedicError(
        f"{_flags(given)} does not fit the model at {shapes}: {cause}", hint
    ) from error


def _starts(ranges: list[range]) -> Iterator[Choice]:
    """The smallest sizes, rounded up to each step in turn. A range too short for it stays."""
    seen = []
    for step in _STEPS:
        rounded = {r: -(-r[0] // step) * step for r in ranges}
        lows = {r: low if low + step <= r[-1] else r[0] for r, low in rounded.items()}
        if lows not in seen:
            seen.append(lows)
            yield lows


def _fitting(trials: _Trials, sizes: range, lows: Choice) -> range | None:
    """`sizes` with the first step that the model takes, while the other ranges stay at `lows`."""
    low = lows[sizes]
    for step in dict.fromkeys((sizes.step, *_STEPS)):
        tried = [low + offset * step for offset in _OFFSETS if low + offset * step <= sizes[-1]]
        if step >= sizes.step and tried and all(trials.accepts({**lows, sizes: n}) for n in tried):
            return range(low, sizes[-1] + 1, step)
    return None


def _with_ranges(spec: InputSpec, ranges: Mapping[range, range]) -> InputSpec:
    sizes = [ranges.get(old, old) for old in spec.sizes]
    dims = tuple((each[0], each[-1]) for each in sizes)
    return replace(spec, dims=dims, steps=tuple(each.step for each in sizes))


def _flags(specs: list[InputSpec]) -> str:
    return " ".join(f"--input {spec}" for spec in specs)
