"""Shapes in which some ranges are at their top and the others at their bottom.

Timed requests give equal ranges one size, so `96..384x96..384` yields only squares. A caller is not
bound by that, and may send a portrait page, or a query that is longer than its memory.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from torchmedic.worker.load.requests import Drawn
from torchmedic.workloads.shapes import is_companion

# An input's number, and one of its dimensions.
Place = tuple[int, int]


@dataclass(eq=False)
class _Axis:
    """A dimension that may vary alone, with the dimensions of its companions."""

    sizes: range
    input: int
    # How many earlier dimensions of that input have the same range: 0 for height, 1 for width.
    rank: int
    places: list[Place] = field(default_factory=list)


def _axes(requests: Drawn) -> list[_Axis]:
    axes: list[_Axis] = []
    companion = [is_companion(name) for name in requests.names]
    for number in sorted(range(len(requests.specs)), key=lambda number: companion[number]):
        dims = requests.specs[number].sizes
        for dim, sizes in enumerate(dims):
            if len(sizes) == 1:
                continue
            axis = _Axis(sizes, number, dims[:dim].count(sizes))
            if companion[number]:
                axis = _described_axis(axis, axes) or axis
            if axis not in axes:
                axes.append(axis)
            axis.places.append((number, dim))
    return axes


def _described_axis(own: _Axis, axes: list[_Axis]) -> _Axis | None:
    """A companion belongs to the nearest input before it that has its range."""
    return min(
        (axis for axis in axes if axis.sizes == own.sizes),
        key=lambda axis: (axis.rank != own.rank, axis.input > own.input, -axis.input),
        default=None,
    )


def unequal_shapes(requests: Drawn) -> list[list[list[int]]]:
    """The model may refuse any of them."""
    axes = _axes(requests)
    groupings: list[Callable[[_Axis], object]] = [
        lambda axis: (axis.sizes, axis.rank),
        lambda axis: (axis.sizes, axis.input),
        lambda axis: axis.sizes,
        lambda axis: axis,
    ]
    found: list[list[list[int]]] = []
    for key in groupings:
        for leader in axes:
            at_top = [axis for axis in axes if key(axis) == key(leader)]
            shapes = [list(spec.largest) for spec in requests.specs]
            for axis in axes:
                for number, dim in [] if axis in at_top else axis.places:
                    shapes[number][dim] = _bottom(axis.sizes)
            if len(at_top) < len(axes) and shapes not in found:
                found.append(shapes)
    return found


def _bottom(sizes: range) -> int:
    """A size of 1 would broadcast, and so pass for a size that fits."""
    return sizes[1] if sizes[0] == 1 and len(sizes) > 2 else sizes[0]
