"""Linear layers and convs of one group, in int8 or bfloat16.

The knob `quantize` brings these kernels along, so they are not in the registry.
"""

import math
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmedic.kernels.eager import TorchKernel
from torchmedic.kernels.native import library, panels, quantization
from torchmedic.kernels.native.base import NativeConvKernel, NativeKernel
from torchmedic.kernels.native.library import CKernel, CLayer
from torchmedic.kernels.native.linear import NativeLinear
from torchmedic.kernels.native.quantization import RoundedWeight
from torchmedic.kernels.operation import Activation, Operation

# So many products of 255 and 127 fit in 32 bits.
MAX_DEPTH = 2**16
# The input under a whole window, gaps included, is held in scratch memory.
_MAX_WINDOW_PIXELS = 2**14
_WORD = 4
# As PANEL_EXTRA_ROWS in quantized_product.h.
_EXTRA_ROWS = 2


class Precision:
    """What a kernel's numbers are. A kernel inherits from one of the subclasses."""

    name: ClassVar[str]
    code: ClassVar[CKernel]
    weight_dtype: ClassVar[torch.dtype] = torch.int8
    # The steps of an input's grid; None where inputs are floats.
    input_steps: ClassVar[int | None] = None


class Int8(Precision):
    name = "int8"
    code = CKernel.INT8
    input_steps = 2**8 - 1


class Int8Weights(Precision):
    """With 16 bits, rounding the input does far less than rounding the weights, outliers or not."""

    name = "int8-weights"
    code = CKernel.INT8_WEIGHTS
    input_steps = 2**16 - 1


class Bfloat16(Precision):
    name = "bfloat16"
    code = CKernel.BFLOAT16
    weight_dtype = torch.bfloat16


class QuantizedKernel(Precision, NativeKernel):
    @classmethod
    def fits(cls, operation: Operation) -> bool:
        weight, geometry = operation.weight, operation.geometry
        if weight[0].numel() > MAX_DEPTH or (geometry is None) != issubclass(cls, NativeLinear):
            return False
        if geometry is None:
            return True
        axes = zip(weight.shape[2:], geometry.dilation, strict=True)
        window_pixels = math.prod(dilation * (taps - 1) + 1 for taps, dilation in axes)
        return geometry.groups == 1 and window_pixels <= _MAX_WINDOW_PIXELS

    def describe(self, activation: Activation) -> CLayer:
        layer = super().describe(activation)
        layer.has_dot_instruction = library.has_dot_instruction(
            self.instructions, self.weight_dtype
        )
        return layer

    def pack(self, weight: Tensor) -> Tensor:
        """As quantized_conv.c describes. It is held as float32, whatever its words mean."""
        weight = weight.movedim(1, -1).contiguous()
        if self.weight_dtype is torch.int8:
            values, scales, balance = quantization.round_to_int8(weight)
            sums = values.flatten(1).sum(1, dtype=torch.int32)
        else:
            values, scales, balance = quantization.round_to_bfloat16(weight)
            sums = torch.zeros_like(scales, dtype=torch.int32)
        words = _filled(values, _WORD // values.itemsize).flatten().view(torch.int32)
        columns = words.view(len(values), -1), scales.view(torch.int32)[:, None], sums[:, None]
        packed = panels.pack(torch.cat(columns, dim=1), self.instructions)
        return torch.cat([_filled(balance, self.instructions.panel), packed[0].view(torch.float32)])

    def rounded_weight(self) -> RoundedWeight:
        """The inverse of `pack`."""
        start = self.in_channels + -self.in_channels % self.instructions.panel
        packed = self.packed[None, start:].view(torch.int32)
        rows = panels.unpack(packed, self.instructions, (self.out_channels, -1))
        words = rows[:, :-_EXTRA_ROWS].clone(memory_format=torch.contiguous_format)
        values = words.flatten().view(self.weight_dtype)
        values = values.view(self.out_channels, *self.weight_shape[2:], -1)[..., : self.in_channels]
        scales = rows[:, -_EXTRA_ROWS].contiguous().view(torch.float32)
        return RoundedWeight(values, scales, self.packed[: self.in_channels])

    def weight(self) -> Tensor:
        rounded = self.rounded_weight()
        return rounded.scaled(torch.float32).mul_(rounded.balance).movedim(-1, 1).contiguous()

    def exact_product(self, x: Tensor) -> Tensor:
        """What `run` must have before the residual: its rounded numbers, multiplied in float64."""
        rounded = self.rounded_weight()
        if self.input_steps is None:
            x = x.to(self.weight_dtype).double().masked_fill(x.isinf(), torch.nan)
        elif self.geometry is None:
            x = quantization.round_input(x * rounded.balance, self.input_steps, (-1,))
        else:
            is_pointwise = self.weight_shape[2:] == (1, 1) and not any(self.geometry.padding)
            dims = (1,) if is_pointwise else (1, 2, 3)
            x = quantization.round_input(x * rounded.balance[:, None, None], self.input_steps, dims)
        weight = rounded.scaled(torch.float64).movedim(-1, 1)
        return TorchKernel(Operation(weight, self.bias.double(), self.geometry)).run(x)


def _filled(values: Tensor, multiple: int) -> Tensor:
    """With zeros at the end of its last dimension, up to a multiple of `multiple`."""
    spare = -values.shape[-1] % multiple
    return F.pad(values, (0, spare)) if spare else values


class Int8Linear(Int8, QuantizedKernel, NativeLinear):
    pass


class Int8Conv(Int8, QuantizedKernel, NativeConvKernel):
    pass


class Int8WeightsLinear(Int8Weights, QuantizedKernel, NativeLinear):
    pass


class Int8WeightsConv(Int8Weights, QuantizedKernel, NativeConvKernel):
    pass


class Bfloat16Linear(Bfloat16, QuantizedKernel, NativeLinear):
    pass


class Bfloat16Conv(Bfloat16, QuantizedKernel, NativeConvKernel):
    pass


# By their precision's name.
LINEAR_KERNELS = {kind.name: kind for kind in (Int8Linear, Int8WeightsLinear, Bfloat16Linear)}
CONV_KERNELS = {kind.name: kind for kind in (Int8Conv, Int8WeightsConv, Bfloat16Conv)}
