"""Linear layers and convs of one group, in int4, int8 or bfloat16.

The knob `quantize` brings these kernels along, so they are not in the registry.
"""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from torchmedic.kernels.eager import TorchKernel
from torchmedic.kernels.native import library, panels, quantization
from torchmedic.kernels.native.base import NativeKernel
from torchmedic.kernels.native.library import CKernel, CLayer
from torchmedic.kernels.native.linear import NativeLinear
from torchmedic.kernels.native.quantization import INT4_GROUP, INT4_ZERO, RoundedWeight, filled
from torchmedic.kernels.operation import Activation, Operation

# So many products of 255 and 127 fit in 32 bits.
MAX_DEPTH = 2**16
# The input under a whole window, gaps included, is held in scratch memory.
_MAX_WINDOW_PIXELS = 2**14
# Weights are rounded in parts of about this size, whose temporaries stay in the cache.
_PART_ELEMENTS = 2**17
_WORD = 4
# As PANEL_EXTRA_ROWS in quantized_product.h.
_EXTRA_ROWS = 2
_GROUP_WORDS = INT4_GROUP // _WORD
_LOW_HALVES = 0x0F0F0F0F


class Precision:
    """What a kernel's numbers are. A kernel inherits from one of the subclasses."""

    name: ClassVar[str]
    code: ClassVar[CKernel]
    weight_dtype: ClassVar[torch.dtype] = torch.int8
    # The steps of an input's grid; None where inputs are floats, or come in groups.
    input_steps: ClassVar[int | None] = None


class Int4(Precision):
    """Weights and inputs have a scale for each group of channels, as microkernel.h describes."""

    name = "int4"
    code = CKernel.INT4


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
    def __init__(self, operation: Operation) -> None:
        found = library.microkernel_for(self.code)
        assert found is not None
        self.microkernel, self._microkernel_address = found
        self.balance = operation.weight.new_ones(operation.in_channels)
        if self.weight_dtype is torch.int8:
            weights = operation.siblings or [operation.weight.detach()]
            self.balance = quantization.find_balance([self._parts(each) for each in weights])
        super().__init__(operation)

    @staticmethod
    def _parts(weight: Tensor) -> Sequence[Tensor]:
        panel = library.load().instructions.panel
        return torch.split(weight, panel * math.ceil(_PART_ELEMENTS / panel / weight[0].numel()))

    @classmethod
    def fits(cls, operation: Operation) -> bool:
        weight, geometry = operation.weight, operation.geometry
        if weight[0].numel() > MAX_DEPTH or (geometry is None) != issubclass(cls, NativeLinear):
            return False
        if library.microkernel_for(cls.code) is None:
            return False
        if geometry is None:
            return True
        axes = zip(weight.shape[2:], geometry.dilation, strict=True)
        window_pixels = math.prod(dilation * (taps - 1) + 1 for taps, dilation in axes)
        return geometry.groups == 1 and window_pixels <= _MAX_WINDOW_PIXELS

    def describe(self, activation: Activation) -> CLayer:
        layer = super().describe(activation)
        layer.microkernel = self._microkernel_address
        return layer

    def pack(self, weight: Tensor) -> Tensor:
        """As quantized_conv.c describes. It is held as float32, whatever its words mean."""
        pieces = [filled(self.balance, self.instructions.panel)]
        for part in self._parts(weight):
            if len(part) % 2:
                part = torch.cat([part, torch.zeros_like(part[:1])])
            columns = self._to_columns(part.movedim(1, -1).contiguous() / self.balance)
            packed = panels.pack(torch.cat(columns, dim=1), self.instructions)
            pieces.append(packed[0].view(torch.float32))
        return torch.cat(pieces)

    def _to_columns(self, balanced: Tensor) -> list[Tensor]:
        """The parts of each output channel's column in its panel, as words."""
        if self.weight_dtype is torch.int8:
            is_narrow = self.microkernel.sums_in_16_bits and self.code is CKernel.INT8
            values, scales = quantization.round_to_int8(balanced, is_narrow)
            sums = values.flatten(1).sum(1, dtype=torch.int32)
        else:
            values, scales = balanced.bfloat16(), balanced.new_ones(len(balanced))
            sums = torch.zeros_like(scales, dtype=torch.int32)
        step = self.microkernel.step_words * _WORD // values.itemsize
        words = filled(values, step).flatten().view(torch.int32).view(len(values), -1)
        return [self._reordered(words), scales.view(torch.int32)[:, None], sums[:, None]]

    def _from_columns(self, words: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        return self._reordered(words).flatten().view(self.weight_dtype), scales

    def _reordered(self, words: Tensor) -> Tensor:
        """[output channel, word] in the microkernel's order, or back."""
        if not self.microkernel.transposes_squares:
            return words
        return words.reshape(len(words) // 2, 2, -1, 2).transpose(1, 3).reshape(words.shape)

    def rounded_weight(self) -> RoundedWeight:
        """The inverse of `pack`."""
        start = self.in_channels + -self.in_channels % self.instructions.panel
        packed = self.packed[None, start:].view(torch.int32)
        count = self.out_channels + self.out_channels % 2
        rows = panels.unpack(packed, self.instructions, (count, -1))
        words = rows[:, :-_EXTRA_ROWS].clone(memory_format=torch.contiguous_format)
        scales = rows[:, -_EXTRA_ROWS].contiguous().view(torch.float32)
        values, scales = self._from_columns(words, scales)
        values = values.view(count, *self.weight_shape[2:], -1)
        values = values[: self.out_channels, ..., : self.in_channels]
        return RoundedWeight(values, scales[: self.out_channels], self.balance)

    def exact_product(self, x: Tensor) -> Tensor:
        """What `run` must have before the residual: its rounded numbers, multiplied in float64."""
        rounded = self.rounded_weight()
        steps = self.input_steps
        if self.microkernel.sums_in_16_bits and self.code is CKernel.INT8_WEIGHTS:
            steps = 2**14 - 1
        if self.code is CKernel.INT4:
            x = quantization.round_input_in_groups(x * rounded.balance)
        elif steps is None:
            x = x.to(self.weight_dtype).double().masked_fill(x.isinf(), torch.nan)
        elif self.geometry is None:
            x = quantization.round_input(x * rounded.balance, steps, (-1,))
        else:
            is_pointwise = self.weight_shape[2:] == (1, 1) and not any(self.geometry.padding)
            dims = (1,) if is_pointwise else (1, 2, 3)
            x = quantization.round_input(x * rounded.balance[:, None, None], steps, dims)
        weight = rounded.scaled(torch.float64).movedim(-1, 1)
        return TorchKernel(Operation(weight, self.bias.double(), self.geometry)).run(x)


class Int4Linear(Int4, QuantizedKernel, NativeLinear):
    def _to_columns(self, balanced: Tensor) -> list[Tensor]:
        values, scales = quantization.round_to_int4(balanced)
        groups = self._reordered(values.add_(INT4_ZERO).view(torch.int32))
        first, second = groups.view(len(values), -1, 2, _GROUP_WORDS).unbind(2)
        both_scales = scales.bfloat16().view(torch.int32)[..., None]
        blocks = torch.cat([first | second << 4, both_scales], dim=2)
        ones = scales.new_ones(len(values), _EXTRA_ROWS)
        return [blocks.flatten(1), ones.view(torch.int32)]

    def _from_columns(self, words: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        both, both_scales = words.view(len(words), -1, _GROUP_WORDS + 1).split(_GROUP_WORDS, dim=2)
        groups = torch.cat([both, both >> 4], dim=2).flatten(1) & _LOW_HALVES
        values = self._reordered(groups).view(torch.int8) - INT4_ZERO
        return values, both_scales.view(torch.bfloat16).flatten(1).float()


class Int8Linear(Int8, QuantizedKernel, NativeLinear):
    pass


class Int8Conv(Int8, QuantizedKernel):
    pass


class Int8WeightsLinear(Int8Weights, QuantizedKernel, NativeLinear):
    pass


class Int8WeightsConv(Int8Weights, QuantizedKernel):
    pass


class Bfloat16Linear(Bfloat16, QuantizedKernel, NativeLinear):
    pass


class Bfloat16Conv(Bfloat16, QuantizedKernel):
    pass


# By their precision's name.
LINEAR_KERNELS: dict[str, type[QuantizedKernel]] = {
    kind.name: kind for kind in (Int4Linear, Int8Linear, Int8WeightsLinear, Bfloat16Linear)
}
CONV_KERNELS = {kind.name: kind for kind in (Int8Conv, Int8WeightsConv, Bfloat16Conv)}
# A conv uses each weight many times, so reading fewer bytes would gain nothing.
CONV_KERNELS["int4"] = Int8Conv
