"""3x3 convs of stride 1 by Winograd's algorithm.

An output tile of m x m takes (m + 2)^2 multiplications in place of 9 m^2: a quarter for m = 4.
Transformed weights grow by (m + 2)^2 / 9, so which form is fastest depends on the layer.
"""

import math
from typing import ClassVar

import torch
from torch import Tensor

from torchmedic.kernels.native import panels
from torchmedic.kernels.native.base import NativeKernel
from torchmedic.kernels.native.library import CKernel
from torchmedic.kernels.operation import Operation

# With fewer channels, the transforms cost more than the multiplications that they save.
_MIN_CHANNELS = 16
# With fewer output pixels, reading four times the weights takes longer than transforming them.
_MIN_PIXELS_FOR_TRANSFORMED = 128
# Of so many learnt weights, even in 16 bits, fewer than this share have the size of another.
_SAMPLED_WEIGHTS, _MOST_REPEATS = 72, 0.4


def _output_pixels(operation: Operation) -> float:
    """Infinite where the input's size is unknown."""
    shape = operation.input_shape
    return math.inf if shape is None else math.prod(shape) / operation.in_channels


def _is_learnt(weight: Tensor) -> bool:
    """False for filters that were made by hand, or pruned, and may be meant to give exact numbers.

    A count of valid pixels is one. Winograd's algorithm would add noise to it, whatever the input.
    """
    filters = weight.flatten(1)
    sample = filters[:, :_SAMPLED_WEIGHTS].abs().sort().values
    repeats = (sample[:, 1:] == sample[:, :-1]).float().mean(1)
    return bool((repeats[filters.any(1)] < _MOST_REPEATS).all())


class _Winograd(NativeKernel):
    @classmethod
    def fits(cls, operation: Operation) -> bool:
        if operation.geometry is None or operation.weight.shape[2:] != (3, 3):
            return False
        _, stride, dilation, groups = operation.geometry
        return {*stride, *dilation, groups} == {1} and _is_learnt(operation.weight)

    @classmethod
    def preference(cls, operation: Operation) -> int:
        if min(operation.in_channels, operation.out_channels) < _MIN_CHANNELS:
            return -1
        return cls.preference_at(_output_pixels(operation))

    @classmethod
    def preference_at(cls, pixels: float) -> int:
        return 0


class _Transformed(_Winograd):
    """Keeps the weights transformed, and after them as they are, for tiles that need that."""

    grows_weights = True
    # The finite interpolation points, in the order of csrc/winograd_transforms.h.
    points: ClassVar[tuple[float, ...]]

    def _transform(self) -> Tensor:
        """The matrix from a filter's 9 taps to its points, in float64."""
        rows = [[1, point, point**2] for point in self.points] + [[0, 0, 1]]
        one_axis = torch.tensor(rows, dtype=torch.float64, device="cpu")
        return torch.kron(one_axis, one_axis)

    def pack(self, weight: Tensor) -> Tensor:
        matrix = self._transform()

        def to_points(filters: Tensor) -> Tensor:
            return (matrix @ filters.flatten(2).mT.double()).float()

        points = panels.pack(weight, self.instructions, transform=to_points)
        return torch.cat([points, panels.pack(weight, self.instructions)], dim=1)


class Winograd2(_Transformed):
    name = "winograd2"
    code = CKernel.WINOGRAD2
    points = (0, 1, -1)


class Winograd4(_Transformed):
    name = "winograd4"
    code = CKernel.WINOGRAD4
    points = (0, 0.625, -0.625, 1.5, -1.5)

    @classmethod
    def preference_at(cls, pixels: float) -> int:
        return 3 if pixels >= _MIN_PIXELS_FOR_TRANSFORMED else 0


class Winograd4Lean(_Winograd):
    """Keeps the weights at their own size, and transforms them in each call."""

    name = "winograd4-lean"
    code = CKernel.WINOGRAD4_LEAN

    @classmethod
    def preference_at(cls, pixels: float) -> int:
        return 2

    def pack(self, weight: Tensor) -> Tensor:
        return panels.pack(weight, self.instructions)
