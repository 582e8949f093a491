"""A layer and the operators that were fused into it, as one step of a graph."""

from typing import Any

from torch import Tensor, nn

from torchmedic.runtime.entry import Run
from torchmedic.runtime.finite import is_finite
from torchmedic.runtime.overrides import is_plain
from torchmedic.runtime.packed import PackedLayer


class FusedGroup(nn.Module):
    """`as_written` runs the same operators one by one, for inputs that the kernel does not take.

    It is a module, outside the model's tree, so that checks and profiles can watch its calls.
    """

    def __init__(self, layer: PackedLayer, as_written: Run, may_overwrite_residual: bool) -> None:
        super().__init__()
        self.layer, self.as_written = layer, as_written
        self.may_overwrite_residual = may_overwrite_residual
        # Set where the kernel would lose a NaN, and the input is not known to be finite.
        self.tests_inputs = False
        self.training = False

    def forward(self, x: Any, *residual: Any) -> Tensor:
        output = None
        usable = is_plain(x) and (not residual or _can_add(residual[0], x))
        if usable and (not self.tests_inputs or all(map(is_finite, (x, *residual)))):
            added = residual[0] if residual else None
            output = self.layer.run(x, added, self.may_overwrite_residual)
        if output is None:
            output = self.as_written(x.to_dense() if x.is_mkldnn else x, *residual)
        return output


def _can_add(residual: Any, x: Tensor) -> bool:
    return is_plain(residual) and residual.dtype == x.dtype and residual.layout == x.layout
