"""A layout as users set it: on the model and its input, with none of our guards."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.core.records import Value, Variant
from torchmedic.rewrite.layout import FORMATS
from torchmedic.rewrite.nested import map_tensors
from torchmedic.rewrite.plan import Plan
from torchmedic.rewrite.tuned import make_plan
from torchmedic.worker.requests import Call


def _convert(tensor: Tensor, layout: Value | None) -> Tensor:
    if tensor.layout != torch.strided or tensor.dim() not in FORMATS:
        return tensor
    if layout == "channels_last":
        return tensor.to(memory_format=FORMATS[tensor.dim()])
    return tensor.to_mkldnn() if layout == "blocked" and tensor.is_floating_point() else tensor


def convert_input(call: Call, layout: Value | None) -> Call:
    converted: Call = map_tensors(lambda tensor: _convert(tensor, layout), call)
    return converted


def raw_plan(model: nn.Module, variant: Variant) -> Plan:
    if "on" in (variant.knobs.get("prepack"), variant.knobs.get("fuse")):
        return make_plan(model, variant)
    plan = make_plan(model, variant.without("layout"))
    if variant.knobs.get("layout") == "channels_last":
        plan.root._apply(lambda tensor: _convert(tensor, "channels_last"))
    return plan


class Raw(nn.Module):
    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.model, self.contexts = plan.finish(), plan.contexts

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for context in self.contexts:
                stack.enter_context(context())
            return self.model(*args, **kwargs)
