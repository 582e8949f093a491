"""Depthwise 2-D convs, and grouped ones with a few channels in each group."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmedic.kernels.native import library
from torchmedic.kernels.native.base import NativeKernel
from torchmedic.kernels.operation import Operation


def has_narrow_groups(operation: Operation) -> bool:
    """Whether a vector holds a whole number of groups, of as many outputs as inputs."""
    if operation.geometry is None or operation.geometry.groups == 1:
        return False
    lanes, group_width = library.load().instructions.lanes, operation.weight.shape[1]
    return operation.in_channels == operation.out_channels and lanes % group_width == 0


class NativeDepthwise(NativeKernel):
    name = "native"
    code = library.CKernel.DEPTHWISE

    @classmethod
    def fits(cls, operation: Operation) -> bool:
        return has_narrow_groups(operation)

    def _exchange(self, weight: Tensor) -> Tensor:
        """From [output, input, y, x] to the [output, turn, y, x] of csrc/depthwise.c, and back."""
        channels, group_width = weight.shape[:2]
        outputs = torch.arange(channels, device="cpu")[:, None]
        turns = torch.arange(group_width, device="cpu")
        return weight[outputs, outputs % group_width ^ turns]

    def pack(self, weight: Tensor) -> Tensor:
        lanes = self.instructions.lanes
        filters = self._exchange(weight).transpose(1, 2).flatten(1)
        filters = F.pad(filters, (0, 0, 0, -len(weight) % lanes))
        return filters.view(-1, lanes, filters.shape[1]).transpose(1, 2).contiguous()
