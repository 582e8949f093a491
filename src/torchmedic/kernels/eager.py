"""torch's own operators, which take any operation and any input."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from torchmedic.kernels.kernel import Kernel
from torchmedic.kernels.operation import Operation, add_and_activate


class TorchKernel(Kernel):
    name = "torch"
    family = "torch"

    @classmethod
    def supports(cls, operation: Operation) -> bool:
        return True

    def __init__(self, operation: Operation, prepack: bool = True) -> None:
        super().__init__(operation)
        self._operation = operation

    def run(self, x: Tensor, residual: Any = None, may_overwrite_residual: bool = False) -> Tensor:
        weight, bias = self._operation.weight, self._operation.bias
        if self._operation.geometry is None:
            output = F.linear(x, weight, bias)
        else:
            padding, stride, dilation, groups = self._operation.geometry
            conv = F.conv3d if weight.dim() == 5 else F.conv2d
            output = conv(x, weight, bias, stride, padding, dilation, groups)
        return add_and_activate(output, residual, self.activation)

    def weight(self) -> Tensor:
        return self._operation.weight
