"""What a kernel is. Any subclass with a `name`, anywhere in this package, is in the registry."""

from typing import ClassVar

from torch import Tensor

from torchmedic.kernels.operation import Operation


class Kernel:
    """One way to compute an `Operation`. An instance holds one layer's packed weights."""

    # As a recipe names it. Kernels that never support the same operation may share a name.
    name: ClassVar[str]
    # "torch", "onednn" or "native".
    family: ClassVar[str]
    # Whether its packed weights are much larger than the dense ones.
    grows_weights: ClassVar[bool] = False

    @classmethod
    def supports(cls, operation: Operation) -> bool:
        """Whether it can compute `operation` on this machine."""
        raise NotImplementedError

    @classmethod
    def preference(cls, operation: Operation) -> int:
        """Where nothing was measured, the highest in a family is taken.

        The doctor does not time a kernel whose preference is negative.
        """
        return 1

    def __init__(self, operation: Operation) -> None:
        """Pack the weights."""

    def run(self, x: Tensor) -> Tensor:
        """For a kernel that torch runs. The executor runs the native ones.

        A conv's result may be channels-last whatever the layout of `x`.
        """
        raise NotImplementedError
