"""What a kernel is asked to compute: `activation(conv_or_linear(x) + residual)`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Activation:
    """An activation under oneDNN's name for it. `algorithm` is GELU's `approximate`."""

    name: str = "none"
    scalars: tuple[float, ...] = ()
    algorithm: str = ""

    @property
    def post_op(self) -> tuple[str, Sequence[float], str]:
        return self.name, self.scalars, self.algorithm

    def apply_(self, x: Tensor) -> Tensor:
        if self.name == "gelu":
            torch.ops.aten.gelu_(x, approximate=self.algorithm)
        elif self.name != "none":
            name = "silu" if self.name == "swish" else self.name
            getattr(torch.ops.aten, f"{name}_")(x, *self.scalars)
        return x


NO_ACTIVATION = Activation()


class Geometry(NamedTuple):
    """A conv's settings, with one entry for each spatial dimension. Padding is with zeros."""

    padding: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def output_size(self, size: Sequence[int], kernel_size: Sequence[int]) -> list[int]:
        """The spatial size of the output. An entry below 1 means that the input is too small."""
        dimensions = zip(size, kernel_size, self.padding, self.stride, self.dilation, strict=True)
        return [
            (length + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
            for length, taps, padding, stride, dilation in dimensions
        ]


@dataclass(frozen=True, eq=False)
class Operation:
    """A 2-D or 3-D conv or, without `geometry`, a linear layer. No kernel writes to its tensors.

    `input_shape` is the input that the layer usually sees, where that is known.
    """

    weight: Tensor
    bias: Tensor | None = None
    geometry: Geometry | None = None
    activation: Activation = NO_ACTIVATION
    input_shape: Sequence[int] | None = None

    @property
    def in_channels(self) -> int:
        groups = self.geometry.groups if self.geometry else 1
        return self.weight.shape[1] * groups

    @property
    def out_channels(self) -> int:
        return self.weight.shape[0]


def add_and_activate(output: Tensor, residual: Any, activation: Activation) -> Tensor:
    """Finish the fresh `output` of a kernel that did neither."""
    if residual is not None:
        fits = (
            type(residual) is Tensor
            and residual.shape == output.shape
            and residual.dtype == output.dtype
        )
        output = output.add_(residual) if fits else output + residual
    return activation.apply_(output)
