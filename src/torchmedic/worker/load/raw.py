"""A layout as users set it: on the model and its input, with none of our guards."""

import functools
import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.calls.layout import FORMATS
from torchmedic.calls.trees import map_tensors
from torchmedic.catalog.knobs import active, get_knob
from torchmedic.core.errors import Unavailable
from torchmedic.records.run import Knobs, Value, Variant
from torchmedic.runtime.copying import clone
from torchmedic.runtime.entry import Run
from torchmedic.runtime.plan import Plan
from torchmedic.runtime.switches import fastpath_off
from torchmedic.runtime.tuning import plan_of, run_passes, tune
from torchmedic.runtime.verified import VerifiedInputs
from torchmedic.worker.load.requests import Call
from torchmedic.workloads.shapes import InputSpec

_FOR_GOOD = ExitStack()


def _convert(tensor: Tensor, layout: Value | None) -> Tensor:
    if tensor.layout != torch.strided or tensor.dim() not in FORMATS:
        return tensor
    if layout == "channels_last":
        return tensor.to(memory_format=FORMATS[tensor.dim()])
    return tensor.to_mkldnn() if layout == "blocked" and tensor.is_floating_point() else tensor


def convert_input(call: Call, layout: Value | None) -> Call:
    converted: Call = map_tensors(lambda tensor: _convert(tensor, layout), call)
    return converted


def require_effect(model: nn.Module, specs: Sequence[InputSpec], knobs: Knobs, train: bool) -> None:
    ours = [name for name in active(knobs, process=False) if not get_knob(name).can_train]
    if train and ours:
        raise Unavailable(f"{ours[0]}={knobs[ours[0]]} is for inference, and cannot train")
    layout, ranks = knobs.get("layout", "contiguous"), {len(spec.dims) for spec in specs}
    if layout == "channels_last":
        ranks |= {weight.dim() for weight in model.parameters()}
    if layout != "contiguous" and not ours and not ranks & FORMATS.keys():
        raise Unavailable(f"layout={layout} has no effect: no tensor has 4 or 5 dimensions")


def build(model: nn.Module, variant: Variant) -> tuple[nn.Module, Plan]:
    """The model under `variant`. Only rewrites that torch does not have go through `tune`."""
    knobs = active(variant.knobs, process=False)
    if any(not get_knob(name).can_train for name in knobs):
        has_own_layout = "on" in (knobs.get("prepack"), knobs.get("fuse")) or "kernels" in knobs
        plan = plan_of(tune(model, variant if has_own_layout else variant.without("layout")))
        assert plan is not None
        return plan.root, plan

    plan = Plan(clone(model), variant.without("layout"), VerifiedInputs((), ()), inplace=False)
    run_passes(plan)
    if knobs.get("fastpath") == "off":
        plan.entry.contexts.append(fastpath_off)
    if knobs.get("layout") == "channels_last":
        plan.root._apply(lambda tensor: _convert(tensor, "channels_last"))
    return Raw(plan), plan


class Raw(nn.Module):
    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.model, self.contexts, self.cast = plan.root, plan.entry.contexts, plan.entry.cast

    def for_good(self) -> nn.Module:
        """The bare model, with its switches set for the life of this process and off the clock."""
        for context in self.contexts:
            _FOR_GOOD.enter_context(context())
        self.contexts = []
        return self if self.cast else self.model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self.model, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """The model's other methods are ways in too."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "model" or name.startswith("_"):
                raise
        found = getattr(self.model, name)
        return functools.partial(self._call, found) if inspect.ismethod(found) else found

    def _call(self, method: Run, /, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for context in self.contexts:
                stack.enter_context(context())
            return self.cast(method, args, kwargs) if self.cast else method(*args, **kwargs)
