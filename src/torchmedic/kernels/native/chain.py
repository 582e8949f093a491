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


def can_chain(layers: Sequence[CLayer]) -> bool:
    """Whether the C code can run `layers` as one chain."""
    neighbours = itertools.pairwise(layers)
    return (
        len(layers) <= library.MAX_CHAIN
        and all(before.out_channels == after.in_channels for before, after in neighbours)
        and (len(layers) == 1 or all(layer.y.padding < layer.y.size for layer in layers))
    )


def _margin(window: CWindow) -> int:
    """The output has (length + margin) // stride entries along the window's axis."""
    return int(2 * window.padding - window.dilation * (window.size - 1) - 1 + window.stride)


class Chain:
    """Layers that each take the output of the one before. Their owners keep the weights alive.

    `activation` is that of the last layer.
    """

    def __init__(self, layers: Sequence[CLayer], activation: Activation = NO_ACTIVATION) -> None:
        assert can_chain(layers)
        self._run = library.load().run
        self._count = len(layers)
        self._layers = (CLayer * self._count)(*layers)
        # For a residual that torch must add, before the activation.
        self._bare_layers = (CLayer * self._count)(*layers)
        self._bare_layers[-1].activation = library.c_activation(NO_ACTIVATION)
        self._activation = activation
        self._in_channels, self._out_channels = layers[0].in_channels, layers[-1].out_channels
        self._reads_planar = layers[0].kernel == CKernel.STEM
        self._steps = [(_margin(c.y), c.y.stride, _margin(c.x), c.x.stride) for c in layers]

    def run(
        self, x: Tensor, residual: Any = None, may_overwrite_residual: bool = False
    ) -> Tensor | None:
        """As `Kernel.run`."""
        if not is_readable(x) or x.dim() != 4:
            return None
        batch, channels, height, width = x.shape
        if channels != self._in_channels or not (batch and height and width):
            return None
        rows, columns = height, width
        for y_margin, y_stride, x_margin, x_stride in self._steps:
            rows, columns = (rows + y_margin) // y_stride, (columns + x_margin) // x_stride
            if rows < 1 or columns < 1:
                return None

        planar = False
        if not x.is_contiguous(memory_format=_CHANNELS_LAST):
            planar = self._reads_planar and x.is_contiguous()
            if not planar:
                x = x.contiguous(memory_format=_CHANNELS_LAST)

        channels = self._out_channels
        shape = (batch, channels, rows, columns)
        layers, addend = self._layers, 0
        if residual is not None:
            if is_laid_out_as(residual, shape, _CHANNELS_LAST):
                addend = residual.data_ptr()
            else:
                layers = self._bare_layers
        source = x.data_ptr()
        output: Tensor
        if addend and may_overwrite_residual and addend != source:
            output = residual
        else:
            strides = (rows * columns * channels, 1, columns * channels, channels)
            output = x.new_empty_strided(shape, strides)

        request = library.pack_request(
            ctypes.addressof(layers),
            self._count,
            source,
            addend,
            output.data_ptr(),
            batch,
            height,
            width,
            planar,
        )
        if self._run(request):
            raise MemoryError(library.OUT_OF_MEMORY)
        if layers is self._bare_layers:
            return add_and_activate(output, residual, self._activation)
        return output
