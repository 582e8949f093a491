"""What all native kernels share."""

from typing import ClassVar

import torch
from torch import Tensor

from torchmedic.kernels.kernel import Kernel
from torchmedic.kernels.native import library
from torchmedic.kernels.native.library import CKernel, CLayer, CWindow
from torchmedic.kernels.operation import Activation, Operation


class NativeKernel(Kernel):
    """A subclass names its C kernel, and packs the weight as that expects."""

    family = "native"
    code: ClassVar[CKernel]

    @classmethod
    def supports(cls, operation: Operation) -> bool:
        return (
            operation.weight.dtype is torch.float32
            and _has_valid_geometry(operation)
            and library.is_available()
            and cls.fits(operation)
        )

    @classmethod
    def fits(cls, operation: Operation) -> bool:
        """Whether the C kernel computes this kind of float32 linear layer or 2-D conv."""
        raise NotImplementedError

    def pack(self, weight: Tensor) -> Tensor:
        raise NotImplementedError

    def __init__(self, operation: Operation) -> None:
        self.instructions = library.load().instructions
        self.weight_shape = operation.weight.shape
        self.geometry = operation.geometry
        self.in_channels, self.out_channels = operation.in_channels, operation.out_channels
        self.groups = operation.geometry.groups if operation.geometry else 1

        self.packed = self.pack(operation.weight.detach())
        self.bias = self.packed.new_zeros(self.out_channels, dtype=torch.float32)
        if operation.bias is not None:
            self.bias.copy_(operation.bias.detach())

    def describe(self, activation: Activation) -> CLayer:
        """The layer as C sees it. It points into this kernel's tensors."""
        windows = [CWindow(1, 1, 0, 1)] * 2
        if self.geometry:
            padding, stride, dilation, _ = self.geometry
            windows = list(map(CWindow, self.weight_shape[2:], stride, padding, dilation))
        pointers = self.packed.data_ptr(), self.bias.data_ptr()
        sizes = self.in_channels, self.out_channels, self.groups
        return CLayer(self.code, *pointers, *sizes, *windows, library.c_activation(activation))


def _has_valid_geometry(operation: Operation) -> bool:
    if operation.geometry is None:
        return operation.weight.dim() == 2
    padding, stride, dilation, groups = operation.geometry
    return (
        operation.weight.dim() == 4
        and len(padding) == len(stride) == len(dilation) == 2
        and min(padding) >= 0
        and min(*stride, *dilation, groups) >= 1
        and max(*padding, *stride, *dilation) <= library.MAX_SETTING
        and operation.out_channels % groups == 0
    )
