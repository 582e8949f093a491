"""Transposed convs whose windows do not overlap, as in a U-Net's way up."""

from torch import Tensor

from torchmedic.kernels.native import library, panels
from torchmedic.kernels.native.base import NativeKernel
from torchmedic.kernels.operation import Operation


class TransposedConv(NativeKernel):
    """The stride is the window's size, and there is one group and no padding.

    Its operation has the output channels first, as any other. It is not in the registry.
    """

    code = library.CKernel.TRANSPOSED

    def __init__(self, operation: Operation) -> None:
        vars(self)["name"] = "native"
        super().__init__(operation)

    def pack(self, weight: Tensor) -> Tensor:
        _, inputs, height, width = weight.shape
        by_place = weight.permute(2, 3, 0, 1).reshape(-1, inputs)
        return panels.pack(by_place, self.instructions, groups=height * width)
