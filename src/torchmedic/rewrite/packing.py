"""Whether a conv weight that was packed for one input suits another.

oneDNN chooses the packing by the input's size and the thread count. Given a weight in another
packing, it converts that on every call, often with a loop some thirty times slower than the one
for dense weights: a second for 36 MiB. A weight that does not suit is therefore made dense first.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchmedic.rewrite import private

# For a smaller weight, asking about each new size costs more than the slow conversions would.
_LEAST_ELEMENTS = 100_000
_MOST_ANSWERS = 8192
# Shared by all layers, since deep models repeat a few kinds.
_answers: dict[tuple[object, ...], bool] = {}


@dataclass(frozen=True)
class Packing:
    """What a weight was packed for."""

    geometry: private.Geometry
    shape: tuple[int, ...]
    threads: int

    @classmethod
    def now(cls, geometry: private.Geometry, shape: Sequence[int]) -> "Packing":
        return cls(geometry, tuple(shape), torch.get_num_threads())

    def pack(self, weight: Tensor) -> Tensor:
        packed: Tensor = private.pack_conv(weight, self.geometry, self.shape)
        return packed

    def suits(self, packed: Tensor, shape: tuple[int, ...]) -> bool:
        threads = torch.get_num_threads()
        if (shape == self.shape and threads == self.threads) or packed.numel() < _LEAST_ELEMENTS:
            return True
        key = repr(self), packed.shape, packed.dtype, shape, threads
        if (answer := _answers.get(key)) is None:
            if len(_answers) >= _MOST_ANSWERS:
                _answers.clear()
            other = private.pack_conv(packed.to_dense(), self.geometry, shape)
            answer = _answers[key] = private.packed_alike(packed, other)
        return answer
