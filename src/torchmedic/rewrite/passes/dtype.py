"""Compute in another float type, behind the model's own."""

import functools
from typing import Any

import torch
from torch import nn

from torchmedic.core.errors import Unavailable
from torchmedic.core.records import Value
from torchmedic.rewrite.nested import map_tensors, tensors
from torchmedic.rewrite.plan import Plan
from torchmedic.rewrite.structure import float_dtype


def recast(value: Any, old: torch.dtype, new: torch.dtype) -> Any:
    return map_tensors(lambda tensor: tensor.to(new) if tensor.dtype == old else tensor, value)


class Cast(nn.Module):
    def __init__(self, model: nn.Module, outer: torch.dtype | None, inner: torch.dtype) -> None:
        super().__init__()
        self.model, self.outer, self.inner = model, outer, inner

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        floats = (t.dtype for t in tensors((args, kwargs)) if t.is_floating_point())
        outer = self.outer or next(floats, self.inner)
        args, kwargs = recast((args, kwargs), outer, self.inner)
        return recast(self.model(*args, **kwargs), self.inner, outer)


def rewrite(plan: Plan, value: Value) -> None:
    outer, inner = float_dtype(plan.root), getattr(torch, str(value))
    plan.root.to(inner)
    if float_dtype(plan.root) not in (None, inner):
        raise Unavailable("the model's weights did not take the type")
    plan.wrappers.append(functools.partial(Cast, outer=outer, inner=inner))
