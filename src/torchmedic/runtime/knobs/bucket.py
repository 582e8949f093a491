"""Pad the varying dimensions of a model's inputs, and crop its outputs back."""

import functools
import itertools
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchmedic.calls.trees import map_tensors, tensors
from torchmedic.core.errors import Unavailable
from torchmedic.runtime.copying import trial_copy
from torchmedic.runtime.model import Run, Runtime
from torchmedic.runtime.structure import positional_parameters
from torchmedic.runtime.switches import onednn_off
from torchmedic.workloads.buckets import padded_size
from torchmedic.workloads.shapes import InputSpec

# An input's index, and one of its dimensions.
Dimension = tuple[int, int]
# Dimensions that vary, and that the model needs to be equal. Most axes have only one.
Axis = tuple[Dimension, ...]
# An output tensor's place among the outputs, and one of its dimensions.
Place = tuple[int, int]
Sizes = dict[Place, int]
# How many sets of dimensions are tried in search of those that must be equal.
_MAX_TRIES = 32


@dataclass(frozen=True)
class Staircase:
    """An output's size as strides and upsampling make it: `rise` more for each `run` of input."""

    axis: Axis
    start: int
    size: int
    run: int
    rise: int

    def at(self, size: int) -> int:
        return self.size + self.rise * ((size - self.start) // self.run)


class _Prober:
    """Finds the sizes of a model's outputs by running it, where it can on an empty batch."""

    def __init__(self, model: nn.Module, specs: Sequence[InputSpec]) -> None:
        self.model, self.specs, self.empty = model, specs, False
        self.smallest = self.sizes({})
        with suppress(Exception):  # Many models cannot take an empty batch.
            if all(spec.dims[0][0] == spec.dims[0][1] for spec in specs):
                found = self._run({}, empty=True)
                batches = {(n, 0): specs[0].dims[0][0] for n, _ in found if not found[n, 0]}
                self.empty = found | batches == self.smallest

    def sizes(self, lengths: dict[Axis, int]) -> Sizes:
        try:
            return self._run(lengths, self.empty)
        except Exception as error:
            cause = str(error).partition("\n")[0]
            raise Unavailable(f"the model cannot be run from its input shapes: {cause}") from None

    def axes(self) -> list[Axis]:
        """Each dimension alone if the model takes that, or else with those that it must equal."""
        groups: dict[range, list[Dimension]] = {}
        for index, spec in enumerate(self.specs):
            for dim, sizes in enumerate(spec.sizes):
                if len(sizes) > 1:
                    groups.setdefault(sizes, []).append((index, dim))
        axes = []
        for sizes, rest in groups.items():
            while rest:
                partners = (
                    c for n in range(len(rest)) for c in itertools.combinations(rest[1:], n)
                )
                tries = itertools.islice(((rest[0], *others) for others in partners), _MAX_TRIES)
                axis = next((a for a in tries if self._runs({a: sizes[-1]})), tuple(rest))
                axes.append(axis)
                rest = [dimension for dimension in rest if dimension not in axis]
        return axes

    def _runs(self, lengths: dict[Axis, int]) -> bool:
        try:
            self.sizes(lengths)
        except Unavailable:
            return False
        return True

    def _run(self, lengths: dict[Axis, int], empty: bool) -> Sizes:
        given = []
        for index, spec in enumerate(self.specs):
            chosen = {d: size for axis, size in lengths.items() for i, d in axis if i == index}
            shape = [chosen.get(d, low) for d, (low, _) in enumerate(spec.dims)]
            dtype = getattr(torch, spec.dtype or "float32")
            mask = "mask" in (spec.name or "") and "padding" not in (spec.name or "")
            given.append(torch.full([0, *shape[1:]] if empty else shape, int(mask), dtype=dtype))
        named = list(zip((spec.name for spec in self.specs), given, strict=True))
        # oneDNN would keep a kernel for each of these shapes.
        with torch.no_grad(), onednn_off(), torch.random.fork_rng(devices=[]):
            output = self.model(*(t for n, t in named if not n), **{n: t for n, t in named if n})
        return {(n, d): s for n, t in enumerate(tensors(output)) for d, s in enumerate(t.shape)}

    def staircases(self, axis: Axis) -> dict[Place, Staircase]:
        index, dim = axis[0]
        sizes = self.specs[index].sizes[dim]
        low, high = sizes[0], sizes[-1]
        at = functools.cache(lambda size: self.sizes({axis: size - (size - low) % sizes.step}))
        if at(low).keys() != at(high).keys():
            raise Unavailable("the number of outputs follows the input's size")
        return {
            place: _fit(axis, low, high, lambda size, place=place: at(size)[place])  # type: ignore[misc]
            for place in at(low)
            if at(low)[place] != at(high)[place]
        }


def _next_step(size_at: Callable[[int], int], start: int, high: int) -> int:
    """The first size after `start` with another output size; beyond `high` if there is none."""
    end = start + 1
    while end < high and size_at(end) == size_at(start):
        end = 2 * end - start
    sizes = range(start, min(end, high) + 1)
    return start + bisect_left(sizes, True, key=lambda size: size_at(size) != size_at(start))


def _fit(axis: Axis, low: int, high: int, size_at: Callable[[int], int]) -> Staircase:
    first = _next_step(size_at, low, high)
    second = _next_step(size_at, first, high)
    run = second - first if second <= high else high
    stairs = Staircase(axis, first, size_at(first), run, size_at(first) - size_at(low))
    trials = (low, min(second, high), min(second + run, high), (low + high) // 2, high)
    if stairs.rise < 0 or any(stairs.at(size) != size_at(size) for size in trials):
        raise Unavailable("an output does not grow in even steps, so it cannot be cropped back")
    return stairs


class Bucketed:
    """`names` are the model's arguments, in the order of `specs`."""

    def __init__(
        self,
        scheme: str,
        specs: Sequence[InputSpec],
        parameters: Sequence[str],
        axes: list[Axis],
        crops: dict[Place, Staircase],
    ) -> None:
        self.scheme, self.specs = scheme, specs
        self.parameters, self.axes, self.crops = parameters, axes, crops
        positions = itertools.count()
        self.names = [spec.name or self._name(next(positions)) for spec in specs]

    def _name(self, position: int) -> str:
        """A caller may give by keyword what was verified by position, or the other way round."""
        return self.parameters[position] if position < len(self.parameters) else str(position)

    def __call__(self, run: Run, args: Any, kwargs: Any) -> Any:
        given = {self._name(n): value for n, value in enumerate(args)} | kwargs
        lengths = self._lengths(given)
        if lengths is None:
            return run(*args, **kwargs)
        args = tuple(self._pad(self._name(n), value) for n, value in enumerate(args))
        output = run(*args, **{name: self._pad(name, value) for name, value in kwargs.items()})
        numbers = itertools.count()
        return map_tensors(lambda tensor: self._crop(next(numbers), tensor, lengths), output)

    def _lengths(self, given: dict[str, Any]) -> dict[Axis, int] | None:
        """The size of each axis. None for a call of another form, whose crops are not known."""
        inputs: list[Any] = [given.get(name) for name in self.names]
        for value, spec in zip(inputs, self.specs, strict=True):
            if not isinstance(value, Tensor) or value.dim() != len(spec.dims):
                return None
        if any(tensors(value) for name, value in given.items() if name not in self.names):
            return None
        sizes = {axis: {inputs[index].shape[dim] for index, dim in axis} for axis in self.axes}
        if any(len(found) > 1 for found in sizes.values()):
            return None
        return {axis: found.pop() for axis, found in sizes.items()}

    def _pad(self, name: str, value: Any) -> Any:
        if name not in self.names:
            return value
        sides = [0] * 2 * value.dim()
        for dim, sizes in enumerate(self.specs[self.names.index(name)].sizes):
            if len(sizes) > 1:
                size = value.shape[dim]
                extra = padded_size(size, self.scheme) - size
                # A range with a step has only some sizes that the model takes.
                sides[-1 - 2 * dim] = extra + -extra % sizes.step
        # Most masks mark what to keep; torch.nn's padding masks mark what to leave out.
        fill = 0.0
        if "padding" in name and "mask" in name:
            fill = -torch.inf if value.is_floating_point() else 1
        return F.pad(value, sides, value=fill) if any(sides) else value

    def _crop(self, number: int, tensor: Tensor, lengths: dict[Axis, int]) -> Tensor:
        whole = tensor
        for dim in range(tensor.dim()):
            stairs = self.crops.get((number, dim))
            if stairs and stairs.axis in lengths:
                tensor = tensor.narrow(dim, 0, stairs.at(lengths[stairs.axis]))
        return whole if tensor.shape == whole.shape else tensor.clone()


def install(runtime: Runtime, specs: Sequence[InputSpec], scheme: str) -> None:
    if not any(spec.varying for spec in specs):
        raise Unavailable("no dimension of the inputs varies")
    if any(spec.in_list for spec in specs):
        raise Unavailable("the tensors in a list cannot be padded")
    prober, crops = _Prober(trial_copy(runtime.root), specs), dict[Place, Staircase]()
    axes = prober.axes()
    for axis in axes:
        found = prober.staircases(axis)
        if found.keys() & crops.keys():
            raise Unavailable("an output mixes two varying sizes, so it cannot be cropped back")
        crops |= found
    largest = {axis: specs[axis[0][0]].sizes[axis[0][1]][-1] for axis in axes}
    expected = {place: stairs.at(largest[stairs.axis]) for place, stairs in crops.items()}
    if len(axes) > 1 and prober.sizes(largest) != prober.sizes({}) | expected:
        raise Unavailable("an output mixes two varying sizes, so it cannot be cropped back")
    parameters = positional_parameters(runtime.root)
    runtime.wrap(runtime.root, Bucketed(scheme, specs, parameters, axes, crops))
