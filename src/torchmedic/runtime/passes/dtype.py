"""Compute in another float type, behind the model's own."""

import inspect

import torch
from torch import nn

from torchmedic.core.errors import Unavailable
from torchmedic.records.run import Value
from torchmedic.runtime.entry import Cast
from torchmedic.runtime.plan import Plan
from torchmedic.runtime.structure import float_dtype
from torchmedic.runtime.tracing.reading import static_attribute


def rewrite(plan: Plan, value: Value) -> None:
    outer, inner = float_dtype(plan.root), getattr(torch, str(value))
    plan.root.to(inner)
    if float_dtype(plan.root) not in (None, inner):
        raise Unavailable("the model's weights did not take the type")
    plan.entry.cast = Cast(outer, inner)
    plan.rewrote_weights = plan.rewrote_weights or outer != inner
    plan.entry_methods = _methods(plan.root)


def _methods(model: nn.Module) -> list[str]:
    """Methods such as `encode` may use the weights themselves, so they too need their casts."""
    return [
        name
        for name in dir(type(model))
        if not name.startswith("_")
        and not hasattr(nn.Module, name)
        and name not in vars(model)
        and inspect.isfunction(static_attribute(type(model), name))
    ]
