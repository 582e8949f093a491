"""torch's own operators, which take any operation and any input."""

import torch.nn.functional as F
from torch import Tensor

from torchmedic.kernels.kernel import Kernel
from torchmedic.kernels.operation import Operation


class TorchKernel(Kernel):
    name = "torch"
    family = "torch"

    @classmethod
    def supports(cls, operation: Operation) -> bool:
        return True

    def __init__(self, operation: Operation) -> None:
        self._operation = operation

    def run(self, x: Tensor) -> Tensor:
        weight, bias = self._operation.weight, self._operation.bias
        if self._operation.geometry is None:
            return F.linear(x, weight, bias)
        padding, stride, dilation, groups = self._operation.geometry
        conv = F.conv3d if weight.dim() == 5 else F.conv2d
        return conv(x, weight, bias, stride, padding, dilation, groups)
