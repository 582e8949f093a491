"""Layer normalisation over the last dimension."""

import ctypes

from torch import Tensor

from torchmedic.kernels.native import library
from torchmedic.kernels.native.library import CKernel, CLayer, CWindow
from torchmedic.kernels.native.tensors import is_readable


class LayerNorm:
    """To the C code, the input is an image of one row."""

    def __init__(self, gain: Tensor, bias: Tensor, epsilon: float) -> None:
        self._run = library.load().run
        self._channels = channels = len(gain)
        self.weights = [gain.clone(), bias.clone()]
        pointers = [weight.data_ptr() for weight in self.weights]
        windows = [CWindow(1, 1, 0, 1)] * 2
        self._layer = CLayer(CKernel.LAYER_NORM, *pointers, channels, channels, 1, *windows)
        self._layer.epsilon = epsilon

    def run(self, x: Tensor) -> Tensor | None:
        """The result, or None for an input that is left to torch."""
        if not is_readable(x) or not (shape := x.shape) or shape[-1] != self._channels:
            return None
        rows = x.numel() // self._channels
        if rows == 0:
            return None
        x = x.contiguous()
        output = x.new_empty(*shape)
        layer = ctypes.addressof(self._layer)
        request = library.pack_request(layer, 1, x.data_ptr(), 0, output.data_ptr(), 1, 1, rows, 0)
        if self._run(request):
            raise MemoryError(library.OUT_OF_MEMORY)
        return output
