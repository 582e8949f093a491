"""Linear layers as a packed matrix product."""

import ctypes
import math
from typing import Any

import torch
from torch import Tensor

from torchmedic.kernels.native import library, panels
from torchmedic.kernels.native.base import NativeKernel
from torchmedic.kernels.native.tensors import is_laid_out_as, is_readable
from torchmedic.kernels.operation import NO_ACTIVATION, Operation, add_and_activate


class NativeLinear(NativeKernel):
    """To the C code, this is a 1x1 conv on an image of one row."""

    name = "native"
    code = library.CKernel.CONV

    def __init__(self, operation: Operation, prepack: bool = True) -> None:
        super().__init__(operation)
        self._run = library.load().run
        self._layer = self.describe(self.activation)
        # For a residual that torch must add, before the activation.
        self._bare_layer = self.describe(NO_ACTIVATION)

    @classmethod
    def fits(cls, operation: Operation) -> bool:
        return operation.geometry is None

    def pack(self, weight: Tensor) -> Tensor:
        return panels.pack(weight, self.instructions)

    def weight(self) -> Tensor:
        return panels.unpack(self.packed, self.instructions, self.weight_shape)

    def run(
        self, x: Tensor, residual: Any = None, may_overwrite_residual: bool = False
    ) -> Tensor | None:
        if not is_readable(x) or not (shape := x.shape):
            return None
        *leading, channels = shape
        rows = math.prod(leading)
        if channels != self.in_channels or rows == 0:
            return None
        x = x.contiguous()
        # torch parses separate sizes faster than a tuple of them.
        output = x.new_empty(*leading, self.out_channels)

        layer, addend = self._layer, 0
        if residual is not None:
            if is_laid_out_as(residual, output.shape, torch.contiguous_format):
                addend = residual.data_ptr()
            else:
                layer = self._bare_layer
        request = library.pack_request(
            ctypes.addressof(layer), 1, x.data_ptr(), addend, output.data_ptr(), 1, 1, rows, False
        )
        if self._run(request):
            raise MemoryError(library.OUT_OF_MEMORY)
        if layer is self._bare_layer:
            return add_and_activate(output, residual, self.activation)
        return output
