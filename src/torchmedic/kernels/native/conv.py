"""Any 2-D conv as a packed matrix product."""

from torch import Tensor

from torchmedic.kernels.native import library, panels
from torchmedic.kernels.native.base import NativeKernel
from torchmedic.kernels.native.depthwise import has_narrow_groups
from torchmedic.kernels.operation import Operation

# With more, a patch's rows are long enough to gather quickly.
_MAX_STEM_CHANNELS = 4


def _is_stem(operation: Operation) -> bool:
    geometry = operation.geometry
    if geometry is None or operation.in_channels > _MAX_STEM_CHANNELS:
        return False
    return geometry.groups == 1 and geometry.dilation[1] == 1


class NativeConv(NativeKernel):
    name = "native"
    code = library.CKernel.CONV

    @classmethod
    def fits(cls, operation: Operation) -> bool:
        return operation.geometry is not None and not (
            has_narrow_groups(operation) or _is_stem(operation)
        )

    @classmethod
    def preference(cls, operation: Operation) -> int:
        """A group with fewer outputs than a vector has lanes leaves the rest of them idle."""
        assert operation.geometry is not None
        groups = operation.geometry.groups
        narrow = groups > 1 and operation.out_channels // groups < library.load().instructions.lanes
        return 0 if narrow else 1

    def pack(self, weight: Tensor) -> Tensor:
        return panels.pack(weight.permute(0, 2, 3, 1), self.instructions, self.groups)


class NativeStem(NativeConv):
    """A network's first conv. It also reads the contiguous layout without converting it first."""

    name = "native"
    code = library.CKernel.STEM

    @classmethod
    def fits(cls, operation: Operation) -> bool:
        return _is_stem(operation)
