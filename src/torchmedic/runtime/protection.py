"""Refuses what would make a tuned model wrong: training, converting, loading and saving."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.runtime import placeholder
from torchmedic.runtime.entry import FOR_INFERENCE
from torchmedic.runtime.plan import Plan
from torchmedic.runtime.structure import float_dtype


def protect(plan: Plan, dtype: torch.dtype | None) -> None:
    """`dtype` is the model's float type as the user knows it."""
    for module in plan.names:
        if module is not plan.root and not any(True for _ in module.parameters()):
            continue
        protected = _Protected(plan, module, dtype)
        vars(module).update(
            _apply=protected.convert,
            _load_from_state_dict=protected.load,
            _save_to_state_dict=protected.save,
        )
        if module is plan.root:
            vars(module)["train"] = protected.train


class _Protected:
    """Its methods stand in front of nn.Module's."""

    def __init__(self, plan: Plan, module: nn.Module, dtype: torch.dtype | None) -> None:
        self.plan, self.module = plan, module
        own = float_dtype(module)
        self.dtypes = {own, dtype} if plan.entry.cast else {own}

    def train(self, mode: bool = True) -> nn.Module:
        if mode:
            raise RuntimeError(f"{FOR_INFERENCE}; train the original model")
        return type(self.module).train(self.module, False)

    def convert(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        """`to("cpu")` and `float()` pass where they would change nothing."""
        probes = [torch.zeros(1, dtype=dtype) for dtype in self.dtypes]
        results = [(probe, function(probe)) for probe in probes]
        if not any((new.dtype, new.device) == (old.dtype, old.device) for old, new in results):
            raise RuntimeError(f"{FOR_INFERENCE} on the CPU, in the type that was verified")
        return self.module

    def load(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError(f"{FOR_INFERENCE}; load the weights first, and then call apply()")

    def save(self, *args: Any, **kwargs: Any) -> None:
        weights = self.module.parameters(recurse=False)
        if self.plan.rewrote_weights or not all(map(placeholder.is_exact, weights)):
            raise RuntimeError(
                f"{FOR_INFERENCE}, and no longer has its weights as they were loaded; "
                "save the original model's state_dict, or save it before apply()"
            )
        type(self.module)._save_to_state_dict(self.module, *args, **kwargs)
