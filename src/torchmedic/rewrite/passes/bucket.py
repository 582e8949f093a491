"""Pad the varying dimensions of a model's inputs, and crop its outputs back."""

import functools
import inspect
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchmedic.core.buckets import padded_size
from torchmedic.core.errors import Unavailable
from torchmedic.core.records import Value
from torchmedic.core.shapes import InputSpec, Range
from torchmedic.rewrite.nested import map_tensors, tensors
from torchmedic.rewrite.plan import Plan
from torchmedic.rewrite.switches import onednn_off

# A range, and which of a tensor's dimensions with that range it is. Inputs share their axes.
Axis = tuple[Range, int]
# An output tensor's place among the outputs, and one of its dimensions.
Place = tuple[int, int]
Sizes = dict[Place, int]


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


def _axes(spec: InputSpec) -> dict[int, Axis]:
    dims = spec.dims
    return {d: (dim, dims[:d].count(dim)) for d, dim in enumerate(dims) if dim[0] < dim[1]}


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

    def _run(self, lengths: dict[Axis, int], empty: bool) -> Sizes:
        given = []
        for spec in self.specs:
            chosen = {d: lengths[axis] for d, axis in _axes(spec).items() if axis in lengths}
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
        low, high = axis[0]
        at = functools.cache(lambda size: self.sizes({axis: size}))
        if at(low).keys() != at(high).keys():
            raise Unavailable("the number of outputs follows the input's size")
        return {
            place: _fit(axis, lambda size, place=place: at(size)[place])  # type: ignore[misc]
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


def _fit(axis: Axis, size_at: Callable[[int], int]) -> Staircase:
    low, high = axis[0]
    first = _next_step(size_at, low, high)
    second = _next_step(size_at, first, high)
    run = second - first if second <= high else high
    stairs = Staircase(axis, first, size_at(first), run, size_at(first) - size_at(low))
    trials = (low, min(second, high), min(second + run, high), (low + high) // 2, high)
    if stairs.rise < 0 or any(stairs.at(size) != size_at(size) for size in trials):
        raise Unavailable("an output does not grow in even steps, so it cannot be cropped back")
    return stairs


class Bucketed(nn.Module):
    def __init__(
        self,
        model: nn.Module,
        scheme: str,
        specs: Sequence[InputSpec],
        parameters: Sequence[str],
        crops: dict[Place, Staircase],
    ) -> None:
        super().__init__()
        self.model, self.scheme, self.names, self.crops = model, scheme, parameters, crops
        unnamed = [self._name(n) for n, spec in enumerate(s for s in specs if not s.name)]
        self.specs = {spec.name or unnamed.pop(0): spec for spec in specs}

    def _name(self, position: int) -> str:
        """A caller may give by keyword what was verified by position, or the other way round."""
        return self.names[position] if position < len(self.names) else str(position)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        lengths: dict[Axis, int] = {}
        args = tuple(self._pad(self._name(n), value, lengths) for n, value in enumerate(args))
        kwargs = {name: self._pad(name, value, lengths) for name, value in kwargs.items()}
        output = self.model(*args, **kwargs)
        numbers = iter(range(len(tensors(output))))
        return map_tensors(lambda tensor: self._crop(next(numbers), tensor, lengths), output)

    def _pad(self, name: str, value: Any, lengths: dict[Axis, int]) -> Any:
        spec = self.specs.get(name)
        if spec is None or not isinstance(value, Tensor) or value.dim() != len(spec.dims):
            return value
        sides = [0] * 2 * value.dim()
        for dim, axis in _axes(spec).items():
            lengths[axis] = size = value.shape[dim]
            sides[-1 - 2 * dim] = padded_size(size, self.scheme) - size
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


def _positional(model: nn.Module) -> list[str]:
    try:
        parameters = inspect.signature(model.forward).parameters.values()
    except ValueError:  # TorchScript
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def rewrite(plan: Plan, value: Value) -> None:
    """Runs before any other rewrite, while `plan.root` is still the user's model."""
    specs = plan.inputs
    axes = {axis for spec in specs for axis in _axes(spec).values()}
    if not axes:
        raise Unavailable("no dimension of the inputs varies")
    prober, crops = _Prober(plan.root, specs), dict[Place, Staircase]()
    for axis in sorted(axes):
        found = prober.staircases(axis)
        if found.keys() & crops.keys():
            raise Unavailable("an output mixes two varying sizes, so it cannot be cropped back")
        crops |= found
    names = _positional(plan.root)
    plan.outermost = lambda model: Bucketed(model, str(value), specs, names, crops)
