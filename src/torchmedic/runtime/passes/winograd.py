"""Put 3x3 convs on the native Winograd kernels, and no other layer on a native kernel."""

from typing import Any

import torch
from torch import nn

from torchmedic.records.run import Value
from torchmedic.runtime.layers import no_layers, swap_layers
from torchmedic.runtime.passes.kernels import require_native
from torchmedic.runtime.plan import Plan

_MIN_CHANNELS = 32


def rewrite(plan: Plan, value: Value) -> None:
    require_native(plan)
    convs = swap_layers(plan, (nn.Conv2d,), _suits)
    if not convs:
        raise no_layers(
            plan, f"it needs float32 3x3 convs of stride 1 and {_MIN_CHANNELS} channels"
        )
    # Behind oneDNN's, native kernels are taken only by the layers whose hints name them.
    plan.families = [*plan.families, "native"]
    plan.prepack = True
    names = [plan.names[conv] for conv in convs]
    hints = {name: {"kernel": "winograd4", **plan.hints.get(name, {})} for name in names}
    plan.hints = {**plan.hints, **hints}


def _suits(conv: Any) -> bool:
    return bool(
        conv.kernel_size == (3, 3)
        and {*conv.stride, *conv.dilation, conv.groups} == {1}
        and conv.weight.dtype == torch.float32
        and min(conv.in_channels, conv.out_channels) >= _MIN_CHANNELS
    )
