"""What a kernel is asked to compute: a conv or a linear layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


@dataclass(frozen=True)
class Activation:
    """An activation under torch's name for it. `algorithm` is GELU's `approximate`."""

    name: str = "none"
    scalars: tuple[float, ...] = ()
    algorithm: str = ""


NO_ACTIVATION = Activation()


class Geometry(NamedTuple):
    """A conv's settings, with one entry for each spatial dimension. Padding is with zeros."""

    padding: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


@dataclass(frozen=True, eq=False)
class Operation:
    """A 2-D or 3-D conv or, without `geometry`, a linear layer. No kernel writes to its tensors.

    `input_shape` is the input that the layer usually sees, where that is known. `siblings` are
    the weights of all the linear layers that share this input, where there are several.
    """

    weight: Tensor
    bias: Tensor | None = None
    geometry: Geometry | None = None
    input_shape: Sequence[int] | None = None
    siblings: Sequence[Tensor] = ()

    @property
    def in_channels(self) -> int:
        groups = self.geometry.groups if self.geometry else 1
        return self.weight.shape[1] * groups

    @property
    def out_channels(self) -> int:
        return self.weight.shape[0]
