"""A conv weight in oneDNN's packing, and whether that suits another input.

oneDNN chooses the packing by the input's size and the thread count. Given a weight in another
packing, it converts that on every call, often with a loop some thirty times slower than the one
for dense weights: a second for 36 MiB. A weight that does not suit is therefore made dense first.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchmedic.kernels.onednn import operators
from torchmedic.kernels.operation import Geometry

# For a smaller weight, asking about each new size costs more than the slow conversions would.
_MIN_ELEMENTS = 100_000
_MAX_ANSWERS = 8192
# Shared by all layers, since deep models repeat a few kinds.
_answers: dict[tuple[object, ...], bool] = {}


class PackedWeight:
    def __init__(self, weight: Tensor, geometry: Geometry, input_shape: Sequence[int]) -> None:
        self._geometry = geometry
        self._packed_for = tuple(input_shape), torch.get_num_threads()
        self._packed = operators.pack_conv(weight, geometry, input_shape)

    def dense(self) -> Tensor:
        return self._packed.to_dense()

    def for_input(self, shape: tuple[int, ...]) -> Tensor:
        """The weight to hand to oneDNN with an input of `shape`."""
        return self._packed if self._suits(shape) else self.dense()

    def _suits(self, shape: tuple[int, ...]) -> bool:
        packed, wanted = self._packed, (shape, torch.get_num_threads())
        if wanted == self._packed_for or packed.numel() < _MIN_ELEMENTS:
            return True
        key = repr(self._geometry), packed.shape, packed.dtype, self._packed_for, wanted
        answer = _answers.get(key)
        if answer is None:
            if len(_answers) >= _MAX_ANSWERS:
                _answers.clear()
            other = operators.pack_conv(self.dense(), self._geometry, shape)
            answer = _answers[key] = operators.packed_alike(packed, other)
        return answer
