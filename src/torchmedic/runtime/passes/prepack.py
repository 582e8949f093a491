"""Reorder each conv and linear weight once, for the shape that its layer sees."""

from typing import Any

from torchmedic.kernels.onednn import operators
from torchmedic.records.run import Value
from torchmedic.runtime.layers import no_layers, require_onednn, swap_layers
from torchmedic.runtime.plan import Plan


def rewrite(plan: Plan, value: Value) -> None:
    require_onednn(plan)
    if not swap_layers(plan, accept=_onednn_takes):
        raise no_layers(plan, "the model has no conv or linear layer that oneDNN can pack here")
    plan.prepack = True


def _onednn_takes(module: Any) -> bool:
    return operators.supports(module.weight.dtype)
