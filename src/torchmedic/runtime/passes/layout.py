"""Run convs on channels-last or on blocked tensors."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.calls.layout import FORMATS, OutputLayout, is_channels_last, with_plain_strides
from torchmedic.calls.trees import map_tensors
from torchmedic.records.run import Value
from torchmedic.runtime import blocked
from torchmedic.runtime.entry import Run
from torchmedic.runtime.layers import no_layers, swap_layers
from torchmedic.runtime.layout_leaks import VIEW_OR_COPY
from torchmedic.runtime.packed import has_narrow_fault, has_wide_padding
from torchmedic.runtime.plan import Plan
from torchmedic.runtime.structure import CONVS
from torchmedic.runtime.tracing.graph import Trace, function_name


def rewrite(plan: Plan, value: Value) -> None:
    was_channels_last = any(map(is_channels_last, plan.root.parameters()))
    if value == "blocked":
        blocked.convert(plan)
    else:
        _to_channels_last(plan)
        if not was_channels_last:
            plan.hides_layout = True
            plan.add_graph_pass("layout", reshape_for_view)
    plan.entry.layout = OutputLayout(plan.hint("", "output_order", []), was_channels_last)
    for module, name in plan.names.items():
        if not plan.hint(name, "rewrite", True):
            plan.wrap(module, lambda run: functools.partial(_on_contiguous_input, run))
        if plan.hint(name, "output"):
            plan.wrap(module, lambda run: functools.partial(_with_contiguous_output, run))


def _to_channels_last(plan: Plan) -> None:
    """A conv with a channels-last weight gives channels-last output whatever its input."""
    converted = swap_layers(plan, CONVS)
    for module, name in plan.names.items():
        if module in plan.swapped or plan.left_alone(name) or not _has_conv_weight(module):
            continue
        if isinstance(module, CONVS) and _may_meet_a_fault(module):
            plan.wrap(module, lambda run: functools.partial(_on_contiguous_input, run))
            continue
        weight = module.get_parameter("weight")
        weight.data = weight.data.to(memory_format=FORMATS[weight.dim()])
        converted.append(module)
    if not converted:
        raise no_layers(plan, "the model has no conv layer to convert")


def reshape_for_view(plan: Plan, trace: Trace) -> int:
    """A graph gets here only if a copy will do wherever it reshapes.

    Each such place counts, since the graph then spares the Python its contiguous tensors.
    """
    nodes = [node for node in trace.graph.nodes if function_name(node) in VIEW_OR_COPY]
    for node in nodes:
        if node.target == "view":
            node.target = "reshape"
    return len(nodes)


def _may_meet_a_fault(conv: Any) -> bool:
    """For a conv that runs its own forward, which we cannot steer around oneDNN's faults."""
    return has_wide_padding(conv) or (conv.in_channels == 1 and has_narrow_fault(conv))


def _has_conv_weight(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    convs = (*CONVS, nn.ConvTranspose2d, nn.ConvTranspose3d)
    return isinstance(module, convs) and type(weight) is nn.Parameter and weight.dim() in FORMATS


def _contiguous(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided or tensor.dim() < 3:
        return tensor
    return with_plain_strides(tensor)


def _on_contiguous_input(run: Run, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = map_tensors(_contiguous, (args, kwargs))
    return run(*args, **kwargs)


def _with_contiguous_output(run: Run, /, *args: Any, **kwargs: Any) -> Any:
    return map_tensors(_contiguous, run(*args, **kwargs))
