"""Divides by the root mean square over the last dimension."""

import ctypes

from torch import Tensor

from torchmedic.kernels.native import library
from torchmedic.kernels.native.library import CKernel, CLayer, CWindow
from torchmedic.kernels.native.tensors import is_readable


class RmsNorm:
    """To the C code, the input is an image of one row."""

    def __init__(self, epsilon: float) -> None:
        self._run, self._epsilon = library.load().run, epsilon
        # By the number of channels, which only an input tells.
        self._layers: dict[int, CLayer] = {}

    def _describe(self, channels: int) -> CLayer:
        windows = [CWindow(1, 1, 0, 1)] * 2
        layer = CLayer(CKernel.RMS_NORM, None, None, channels, channels, 1, *windows)
        layer.epsilon = self._epsilon
        return self._layers.setdefault(channels, layer)

    def run(self, x: Tensor) -> Tensor | None:
        """The result, or None for an input that is left to torch, which keeps its strides."""
        if not (is_readable(x) and x.is_contiguous() and (shape := x.shape) and x.numel()):
            return None
        channels = shape[-1]
        layer = self._layers.get(channels) or self._describe(channels)
        output, rows = x.new_empty(*shape), x.numel() // channels
        request = library.pack_request(
            ctypes.addressof(layer), 1, x.data_ptr(), 0, output.data_ptr(), 1, 1, rows, False
        )
        if self._run(request):
            raise MemoryError(library.OUT_OF_MEMORY)
        return output
