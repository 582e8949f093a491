"""Linear layers on oneDNN's matrix product, or on its 1x1 conv, which on some CPUs is faster."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchmedic.kernels.kernel import Kernel
from torchmedic.kernels.onednn import operators
from torchmedic.kernels.onednn.packing import PackedWeight
from torchmedic.kernels.operation import (
    NO_ACTIVATION,
    Activation,
    Geometry,
    Operation,
    add_and_activate,
)

_POINTWISE = Geometry((0, 0), (1, 1), (1, 1), 1)


class OneDnnLinear(Kernel):
    """Packs for the operation's input shape or, without one, for the first input that comes."""

    name = "onednn"
    family = "onednn"

    @classmethod
    def supports(cls, operation: Operation) -> bool:
        return operation.geometry is None and operators.can_pack(operation)

    def __init__(self, operation: Operation, prepack: bool = True) -> None:
        super().__init__(operation)
        self.keeps_nan = operators.keeps_nan(operation.activation)
        self._bias = operation.bias
        self._dtype = operation.weight.dtype
        self._in_features = operation.in_channels
        self._weight: Tensor | PackedWeight = operation.weight.contiguous()
        self._must_pack = prepack
        if prepack and operation.input_shape is not None:
            self._pack_for(operation.input_shape)

    def run(
        self, x: Tensor, residual: Any = None, may_overwrite_residual: bool = False
    ) -> Tensor | None:
        if not operators.is_dense(x, self._dtype):
            return None
        if x.dim() < 2 or x.shape[-1] != self._in_features:
            return None
        if self._must_pack:
            self._pack_for(x.shape)
        if residual is None:
            return self._multiply(x.contiguous(), self.activation)
        output = self._multiply(x.contiguous(), NO_ACTIVATION)
        return add_and_activate(output, residual, self.activation)

    def weight(self) -> Tensor:
        weight = self._weight
        return weight.to_dense() if isinstance(weight, Tensor) else weight.dense().flatten(1)

    def _pack_for(self, input_shape: Sequence[int]) -> None:
        self._weight = self._pack(self.weight(), rows=math.prod(input_shape[:-1]))
        self._must_pack = False

    def _pack(self, weight: Tensor, rows: int) -> Tensor | PackedWeight:
        return operators.pack_linear(weight, rows)

    def _multiply(self, x: Tensor, activation: Activation) -> Tensor:
        weight = self._weight
        if isinstance(weight, Tensor):
            return operators.linear(x, weight, self._bias, activation)
        image = x.view(1, 1, -1, self._in_features).permute(0, 3, 1, 2)
        packed = weight.for_input(image.shape)
        output = operators.conv(image, packed, self._bias, _POINTWISE, activation)
        return output.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


class OneDnnLinearAsConv(OneDnnLinear):
    name = "conv"

    @classmethod
    def preference(cls, operation: Operation) -> int:
        return 0

    def _pack(self, weight: Tensor, rows: int) -> PackedWeight:
        return PackedWeight(weight[:, :, None, None], _POINTWISE, (1, self._in_features, 1, rows))
