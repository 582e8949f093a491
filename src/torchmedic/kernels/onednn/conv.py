"""oneDNN's convs."""

from typing import Any

import torch
from torch import Tensor

from torchmedic.kernels.kernel import Kernel
from torchmedic.kernels.onednn import operators
from torchmedic.kernels.onednn.packing import PackedWeight
from torchmedic.kernels.operation import Operation


class OneDnnConv(Kernel):
    name = "onednn"
    family = "onednn"

    @classmethod
    def supports(cls, operation: Operation) -> bool:
        return operation.geometry is not None and operators.supports(operation.weight.dtype)

    def __init__(self, operation: Operation) -> None:
        assert operation.geometry and operation.input_shape
        self._geometry, self._bias = operation.geometry, operation.bias
        self._weight = PackedWeight(operation.weight, self._geometry, operation.input_shape)

    def run(self, x: Tensor) -> Tensor:
        return operators.conv(x, self._weight.for_input(x.shape), self._bias, self._geometry)


class BlockedConv(Kernel):
    """Takes dense or blocked tensors, and gives blocked ones.

    No recipe names it: the knob `layout` brings it along, so it is not in the registry.
    """

    family = "onednn"

    def __init__(self, operation: Operation) -> None:
        assert operation.geometry
        vars(self)["name"] = "blocked"
        self._geometry, self._bias = operation.geometry, operation.bias
        reorder: Any = torch._C._nn.mkldnn_reorder_conv2d_weight
        weight = operation.weight.contiguous().to_mkldnn()
        self._weight: Tensor = reorder(weight, *self._geometry, operation.input_shape)

    def run(self, x: Tensor) -> Tensor:
        blocked = x if x.is_mkldnn else x.to_mkldnn()
        return torch.mkldnn_convolution(blocked, self._weight, self._bias, *self._geometry)
