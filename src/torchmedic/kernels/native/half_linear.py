"""Linear layers whose weights fit in 16 bits exactly. The arithmetic is that of float32.

Most language models are saved in bfloat16 or float16, so loading them as float32 only adds zeros
to each weight. Decoding reads every weight for each token, and little else.
"""

import math
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmedic.kernels.kernel import Kernel
from torchmedic.kernels.native import library
from torchmedic.kernels.native.linear import NativeLinear
from torchmedic.kernels.native.tensors import is_readable
from torchmedic.kernels.operation import Operation, add_and_activate

# Up to this many rows, reading the weights takes longer than the arithmetic.
_FEW_ROWS = 8
# From here on, torch's product gains more by the CPU's bfloat16 instructions than its call costs.
_MANY_ROWS = 24
# Weights are tested in parts of this size, so that a layer that does not fit is soon found out.
_PART_ELEMENTS = 2**16


class _HalfWeights(NativeLinear):
    dtype: ClassVar[torch.dtype]

    @classmethod
    def fits(cls, operation: Operation) -> bool:
        if operation.geometry is not None:
            return False
        parts = operation.weight.detach().split(max(1, _PART_ELEMENTS // operation.in_channels))
        return all(torch.equal(part.to(cls.dtype).float(), part) for part in parts)

    @classmethod
    def preference(cls, operation: Operation) -> int:
        rows = math.prod(operation.input_shape[:-1]) if operation.input_shape else 1
        return 2 if rows <= _FEW_ROWS else 0

    def pack(self, weight: Tensor) -> Tensor:
        return weight.to(self.dtype).contiguous()

    def weight(self) -> Tensor:
        return self.packed.float()


class Bfloat16Weights(_HalfWeights):
    name = "native-bfloat16-weights"
    code = library.CKernel.BFLOAT16_WEIGHTS
    dtype = torch.bfloat16


class Float16Weights(_HalfWeights):
    name = "native-float16-weights"
    code = library.CKernel.FLOAT16_WEIGHTS
    dtype = torch.float16


_BY_DTYPE = {kind.dtype: kind for kind in (Bfloat16Weights, Float16Weights)}
HALF_DTYPES = tuple(_BY_DTYPE)


class HalfLinear(Kernel):
    """For a model that computes in bfloat16 or float16. It reads the model's own weight, uncopied.

    As in torch, the sums are made in float32 and rounded once.
    """

    name = "native"
    family = "native"

    @classmethod
    def supports(cls, operation: Operation) -> bool:
        weight, bias = operation.weight, operation.bias
        if operation.geometry is not None or weight.dtype not in _BY_DTYPE or weight.dim() != 2:
            return False
        if bias is not None and (bias.dtype, bias.shape) != (weight.dtype, weight.shape[:1]):
            return False
        readable = is_readable(weight.detach(), weight.dtype) and weight.numel() > 0
        return readable and library.is_available()

    def __init__(self, operation: Operation, prepack: bool = True) -> None:
        super().__init__(operation)
        self._dtype, self._bias = operation.weight.dtype, operation.bias
        self._product = _BY_DTYPE[self._dtype](Operation(operation.weight, operation.bias))
        self.packed = self._product.packed
        self._most_inputs = math.inf
        if library.has_dot_instruction(self._product.instructions, self._dtype):
            self._most_inputs = _MANY_ROWS * operation.in_channels

    def run(
        self, x: Tensor, residual: Any = None, may_overwrite_residual: bool = False
    ) -> Tensor | None:
        if not is_readable(x, self._dtype):
            return None
        if x.numel() > self._most_inputs:
            output = F.linear(x, self.packed, self._bias)
        elif (wide := self._product.run(x.float())) is None:
            return None
        else:
            output = wide.to(self._dtype)
        return add_and_activate(output, residual, self.activation)

    def weight(self) -> Tensor:
        return self.packed
