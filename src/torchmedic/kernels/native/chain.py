"""Validates an image, and has the C code run one or several layers on it."""

import ctypes
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchmedic.kernels.native import library
from torchmedic.kernels.native.library import CKernel, CLayer, CWindow
from torchmedic.kernels.native.tensors import is_laid_out_as, is_readable
from torchmedic.kernels.operation import NO_ACTIVATION, Activation, add_and_activate

_CHANNELS_LAST = torch.channels_last
# The C code cannot run these on a band of rows.
_UNCHAINABLE = (CKernel.TRANSPOSED, CKernel.MEAN_POOL)

# An image's batch, channels, height and width.
Shape = tuple[int, ...]


def channels_last_strides(shape: Shape) -> tuple[int, ...]:
    _, channels, height, width = shape
    return height * width * channels, 1, width * channels, channels


def can_chain(layers: Sequence[CLayer]) -> bool:
    """Whether the C code can run `layers` as one chain."""
    neighbours = itertools.pairwise(layers)
    return len(layers) == 1 or (
        len(layers) <= library.MAX_CHAIN
        and all(before.out_channels == after.in_channels for before, after in neighbours)
        and all(c.y.padding < c.y.size and c.kernel not in _UNCHAINABLE for c in layers)
    )


def _length_rule(layer: CLayer, window: CWindow) -> tuple[int, int, int]:
    """The output has (length * factor + margin) // divisor entries along the window's axis."""
    if layer.kernel == CKernel.TRANSPOSED:
        return window.stride, 0, 1
    if layer.kernel == CKernel.MEAN_POOL:
        return 0, 1, 1
    span = window.dilation * (window.size - 1) + 1
    return 1, 2 * window.padding - span + window.stride, window.stride


class Chain:
    """Layers that each take the output of the one before.

    `activation` is that of the last layer. The layers' owners keep their weights alive, or hand
    them over as `weights`.
    """

    def __init__(
        self,
        layers: Sequence[CLayer],
        activation: Activation = NO_ACTIVATION,
        weights: Sequence[Tensor] = (),
    ) -> None:
        assert can_chain(layers)
        self._run = library.load().run
        self._count = len(layers)
        self._layers = (CLayer * self._count)(*layers)
        # For a residual that torch must add, before the activation.
        self._bare_layers = (CLayer * self._count)(*layers)
        self._bare_layers[-1].activation = library.c_activation(NO_ACTIVATION)
        self._activation, self.weights = activation, weights
        self._in_channels: int = layers[0].in_channels
        self.out_channels: int = layers[-1].out_channels
        self.reads_planar: bool = layers[0].kernel == CKernel.STEM
        self._rules = [(*_length_rule(c, c.y), *_length_rule(c, c.x)) for c in layers]

    def output_shape(self, shape: Shape) -> Shape | None:
        """None for an image that the layers do not take."""
        batch, channels, height, width = shape
        if channels != self._in_channels or not (batch and height and width):
            return None
        for y_factor, y_margin, y_divisor, x_factor, x_margin, x_divisor in self._rules:
            height = (height * y_factor + y_margin) // y_divisor
            width = (width * x_factor + x_margin) // x_divisor
            if height < 1 or width < 1:
                return None
        return batch, self.out_channels, height, width

    def run(
        self, x: Tensor, residual: Any = None, may_overwrite_residual: bool = False
    ) -> Tensor | None:
        """As `Kernel.run`."""
        if not is_readable(x) or x.dim() != 4 or not (shape := self.output_shape(x.shape)):
            return None
        planar = False
        if not x.is_contiguous(memory_format=_CHANNELS_LAST):
            planar = self.reads_planar and x.is_contiguous()
            if not planar:
                x = x.contiguous(memory_format=_CHANNELS_LAST)

        addend = residual.data_ptr() if is_laid_out_as(residual, shape, _CHANNELS_LAST) else 0
        bare = residual is not None and not addend
        source = x.data_ptr()
        output: Tensor
        if addend and may_overwrite_residual and addend != source:
            output = residual
        else:
            output = x.new_empty_strided(shape, channels_last_strides(shape))
        if self._run(self.request(source, addend, output.data_ptr(), x.shape, planar, bare)):
            raise MemoryError(library.OUT_OF_MEMORY)
        return add_and_activate(output, residual, self._activation) if bare else output

    def request(
        self, x: int, residual: int, output: int, shape: Shape, planar: bool, bare: bool = False
    ) -> bytes:
        """For the library to run on these addresses. `shape` must have passed `output_shape`.

        `bare` leaves the last activation out.
        """
        layers = ctypes.addressof(self._bare_layers if bare else self._layers)
        batch, _, height, width = shape
        return library.pack_request(
            layers, self._count, x, residual, output, batch, height, width, planar
        )
