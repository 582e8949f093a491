"""Linear layers on oneDNN's matrix product, or on its 1x1 conv, which on some CPUs is faster."""

import math

from torch import Tensor

from torchmedic.kernels.kernel import Kernel
from torchmedic.kernels.onednn import operators
from torchmedic.kernels.onednn.packing import PackedWeight
from torchmedic.kernels.operation import Geometry, Operation

_POINTWISE = Geometry((0, 0), (1, 1), (1, 1), 1)


def _rows(operation: Operation) -> int:
    return math.prod(operation.input_shape[:-1]) if operation.input_shape else 1


class OneDnnLinear(Kernel):
    name = "onednn"
    family = "onednn"

    @classmethod
    def supports(cls, operation: Operation) -> bool:
        return operation.geometry is None and operators.supports(operation.weight.dtype)

    def __init__(self, operation: Operation) -> None:
        self._weight = operators.pack_linear(operation.weight.contiguous(), _rows(operation))
        self._bias = operation.bias

    def run(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        return operators.linear(rows, self._weight, self._bias).view(*x.shape[:-1], -1)


class OneDnnLinearAsConv(OneDnnLinear):
    name = "conv"

    @classmethod
    def preference(cls, operation: Operation) -> int:
        return 0

    def __init__(self, operation: Operation) -> None:
        shape = 1, operation.in_channels, 1, _rows(operation)
        weight = operation.weight.contiguous()[:, :, None, None]
        self._packed, self._bias = PackedWeight(weight, _POINTWISE, shape), operation.bias

    def run(self, x: Tensor) -> Tensor:
        image = x.contiguous().view(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)
        output = operators.conv(image, self._packed.for_input(image.shape), self._bias, _POINTWISE)
        return output.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)
