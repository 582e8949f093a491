"""oneDNN's conv."""

from typing import Any

from torch import Tensor

from torchmedic.kernels.kernel import Kernel
from torchmedic.kernels.onednn import operators
from torchmedic.kernels.onednn.packing import PackedWeight
from torchmedic.kernels.operation import NO_ACTIVATION, Operation, add_and_activate


class OneDnnConv(Kernel):
    """Packs for the operation's input shape or, without one, for the first input that comes."""

    name = "onednn"
    family = "onednn"

    @classmethod
    def supports(cls, operation: Operation) -> bool:
        return operation.geometry is not None and operators.can_pack(operation)

    def __init__(self, operation: Operation, prepack: bool = True) -> None:
        super().__init__(operation)
        self.keeps_nan = operators.keeps_nan(operation.activation)
        assert operation.geometry is not None
        self._geometry = operation.geometry
        self._bias = operation.bias
        self._dtype = operation.weight.dtype
        self._in_channels = operation.in_channels
        self._weight_shape = operation.weight.shape
        self._prepack = prepack
        self._weight: Tensor | PackedWeight = operation.weight
        if prepack and operation.input_shape is not None:
            self._weight = PackedWeight(operation.weight, self._geometry, operation.input_shape)

    def run(
        self, x: Tensor, residual: Any = None, may_overwrite_residual: bool = False
    ) -> Tensor | None:
        if not operators.is_dense(x, self._dtype):
            return None
        shape = x.shape
        if len(shape) != len(self._weight_shape) or shape[1] != self._in_channels:
            return None
        size = self._geometry.output_size(shape[2:], self._weight_shape[2:])
        if min(size) < 1:
            return None

        weight = self._weight_for(shape)
        if residual is None:
            return operators.conv(x, weight, self._bias, self._geometry, self.activation)
        output_shape = (shape[0], self._weight_shape[0], *size)
        if may_overwrite_residual and self._can_accumulate(residual, output_shape):
            relu = self.activation.name == "relu"
            output = operators.conv_add_(residual, x, weight, self._bias, self._geometry, relu)
            return output if relu else self.activation.apply_(output)
        output = operators.conv(x, weight, self._bias, self._geometry, NO_ACTIVATION)
        return add_and_activate(output, residual, self.activation)

    def weight(self) -> Tensor:
        weight = self._weight
        return weight if isinstance(weight, Tensor) else weight.dense()

    def _weight_for(self, shape: tuple[int, ...]) -> Tensor:
        weight = self._weight
        if isinstance(weight, Tensor):
            if not self._prepack:
                return weight
            weight = self._weight = PackedWeight(weight, self._geometry, shape)
        return weight.for_input(shape)

    def _can_accumulate(self, residual: Any, output_shape: tuple[int, ...]) -> bool:
        """Whether oneDNN can add its output straight into `residual`."""
        return (
            isinstance(residual, Tensor)
            and operators.is_dense(residual, self._dtype)
            and residual.shape == output_shape
            and residual.movedim(1, -1).is_contiguous()
        )
