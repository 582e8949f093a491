"""Linear layers on a copy of their weight. By default the executor reads the model's own."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from torchmedic.kernels.kernel import Kernel
from torchmedic.kernels.native import library, panels
from torchmedic.kernels.native.base import NativeKernel
from torchmedic.kernels.operation import Operation

# Up to this many rows, reading the weights takes longer than the arithmetic.
_FEW_ROWS = 8
# Weights are tested in parts of this size, so that a layer that does not fit is soon found out.
_PART_ELEMENTS = 2**16


class NativeLinear(NativeKernel):
    """To the C code, this is a 1x1 conv on an image of one row."""

    name = "native-packed"
    code = library.CKernel.CONV

    @classmethod
    def fits(cls, operation: Operation) -> bool:
        return operation.geometry is None

    @classmethod
    def preference(cls, operation: Operation) -> int:
        return 0

    def pack(self, weight: Tensor) -> Tensor:
        return panels.pack(weight, self.instructions)


class DenseLinear(Kernel):
    """The executor's matrix product, on the weight as it lies."""

    name = "native"
    family = "native"

    @classmethod
    def supports(cls, operation: Operation) -> bool:
        return operation.geometry is None

    def __init__(self, operation: Operation) -> None:
        self.packed = operation.weight


class _HalfWeights(DenseLinear):
    """For float32 weights that fit in 16 bits exactly. The arithmetic is that of float32.

    Most language models are saved in bfloat16 or float16, so loading them as float32 only adds
    zeros to each weight. Decoding reads every weight for each token, and little else.
    """

    grows_weights = True
    dtype: ClassVar[torch.dtype]

    @classmethod
    def supports(cls, operation: Operation) -> bool:
        if operation.geometry is not None or operation.weight.dtype is not torch.float32:
            return False
        parts = operation.weight.split(max(1, _PART_ELEMENTS // operation.in_channels))
        return all(torch.equal(part.to(cls.dtype).float(), part) for part in parts)

    @classmethod
    def preference(cls, operation: Operation) -> int:
        rows = math.prod(operation.input_shape[:-1]) if operation.input_shape else 1
        return 2 if rows <= _FEW_ROWS else 0

    def __init__(self, operation: Operation) -> None:
        self.packed = operation.weight.to(self.dtype).contiguous()


class Bfloat16Weights(_HalfWeights):
    name = "native-bfloat16-weights"
    dtype = torch.bfloat16


class Float16Weights(_HalfWeights):
    name = "native-float16-weights"
    dtype = torch.float16
