"""Transposed convs whose windows do not overlap, as in a U-Net's way up."""

from torch import Tensor

from torchmedic.kernels.native import library, panels
from torchmedic.kernels.native.chain import Chain
from torchmedic.kernels.native.library import CKernel, CLayer, CWindow
from torchmedic.kernels.operation import NO_ACTIVATION


def transposed_conv(weight: Tensor, bias: Tensor) -> Chain:
    """The stride is the window's size, and there is one group and no padding."""
    inputs, outputs, height, width = weight.shape
    by_place = weight.permute(2, 3, 1, 0).reshape(-1, inputs)
    packed = panels.pack(by_place, library.load().instructions, groups=height * width)
    bias = bias.clone()
    windows = CWindow(height, height, 0, 1), CWindow(width, width, 0, 1)
    pointers = packed.data_ptr(), bias.data_ptr()
    activation = library.c_activation(NO_ACTIVATION)
    layer = CLayer(CKernel.TRANSPOSED, *pointers, inputs, outputs, 1, *windows, activation)
    return Chain([layer], weights=[packed, bias])
