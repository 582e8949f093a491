"""Put layers on the native kernels."""

from typing import Any

import torch
from torch import nn

from torchmedic.core.errors import Unavailable
from torchmedic.kernels.native import library
from torchmedic.kernels.native.half_linear import HALF_DTYPES
from torchmedic.records.run import Value
from torchmedic.runtime.layers import no_layers, swap_layers
from torchmedic.runtime.native import attention
from torchmedic.runtime.native.chains import chain_layers
from torchmedic.runtime.native.modules import override_modules
from torchmedic.runtime.native.rms_norms import replace_rms_norms
from torchmedic.runtime.native.stretches import join_stretches
from torchmedic.runtime.plan import Plan
from torchmedic.runtime.structure import LINEARS
from torchmedic.runtime.tracing.graph import Trace


def rewrite(plan: Plan, value: Value) -> None:
    require_native(plan)
    families, plan.families = plan.families, ["native", *plan.families]
    if not swap_layers(plan, (nn.Conv1d, nn.Conv2d, *LINEARS), _has_native_type):
        plan.families = families
        raise no_layers(plan, "the model has no linear layer, or float32 1-D or 2-D conv, for them")
    plan.prepack = True

    override_modules(plan)
    attention.catch_in_python(plan)
    if "fuse" in plan.graph_passes:
        plan.add_graph_pass("kernels", _rewrite_graph)


def require_native(plan: Plan) -> None:
    if plan.knobs.get("layout") == "blocked":
        raise Unavailable("native kernels do not work on blocked tensors")
    if plan.knobs.get("runtime", "eager") != "eager":
        raise Unavailable("a runtime brings its own kernels")
    library.load()


def _has_native_type(module: Any) -> bool:
    is_linear = module.weight.dim() == 2
    return module.weight.dtype in (torch.float32, *(HALF_DTYPES if is_linear else ()))


def _rewrite_graph(plan: Plan, trace: Trace) -> int:
    count = attention.replace_in_graph(trace) + replace_rms_norms(trace)
    if plan.knobs.get("layout") == "channels_last":
        count += chain_layers(plan, trace)
        count += join_stretches(plan, trace)
    return count
