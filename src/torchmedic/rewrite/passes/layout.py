"""Run convs on channels-last or on blocked tensors."""

import functools
from typing import Any

import torch
from torch import Tensor, fx, nn

from torchmedic.core.records import Value
from torchmedic.rewrite import blocked
from torchmedic.rewrite.entry import Run
from torchmedic.rewrite.groups import FusedGroup
from torchmedic.rewrite.layers import LAYERS, no_layers, swap_layers
from torchmedic.rewrite.layout import FORMATS, OutputLayout, is_channels_last
from torchmedic.rewrite.nested import map_tensors
from torchmedic.rewrite.packed import has_wide_padding
from torchmedic.rewrite.plan import Plan
from torchmedic.rewrite.structure import CONVS
from torchmedic.rewrite.tracing.graph import Trace, writes_in_place


def rewrite(plan: Plan, value: Value) -> None:
    was_channels_last = any(map(is_channels_last, plan.root.parameters()))
    if value == "blocked":
        blocked.convert(plan)
    else:
        _to_channels_last(plan)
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
        if isinstance(module, CONVS) and has_wide_padding(module):
            plan.wrap(module, lambda run: functools.partial(_on_contiguous_input, run))
            continue
        weight = module.get_parameter("weight")
        weight.data = weight.data.to(memory_format=FORMATS[weight.dim()])
        converted.append(module)
    if not converted:
        raise no_layers(plan, "the model has no conv layer to convert")
    plan.add_graph_pass("layout", reshape_for_view)


def reshape_for_view(plan: Plan, trace: Trace) -> int:
    """`view` raises on many channels-last tensors, where `reshape` makes a copy.

    The copy will do wherever nothing writes to either of the two afterwards.
    """

    def is_fresh(node: Any) -> bool:
        return isinstance(node, fx.Node) and isinstance(trace.target(node), (*LAYERS, FusedGroup))

    writes = [node for node in trace.graph.nodes if writes_in_place(node, trace.target(node))]
    count = 0
    for view in [n for n in trace.graph.nodes if n.op == "call_method" and n.target == "view"]:
        written: list[Any] = [
            n.kwargs.get("out") or n.args[0] for n in writes if n > view and n.args
        ]
        takes_sizes = not view.kwargs and not any(map(_may_be_dtype, view.args[1:]))
        stored = view.args[0].op in ("placeholder", "get_attr")
        if takes_sizes and not stored and all(is_fresh(node) and node > view for node in written):
            view.target = "reshape"
            count += 1
    return count


def _may_be_dtype(value: Any) -> bool:
    return isinstance(value, torch.dtype) or (isinstance(value, fx.Node) and "dtype" in value.args)


def _has_conv_weight(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    convs = (*CONVS, nn.ConvTranspose2d, nn.ConvTranspose3d)
    return isinstance(module, convs) and type(weight) is nn.Parameter and weight.dim() in FORMATS


def _contiguous(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided or tensor.dim() < 3:
        return tensor
    # The view also resets the strides of size-1 dimensions, from which torch guesses the layout.
    return tensor.contiguous().view(-1).view(tensor.shape)


def _on_contiguous_input(run: Run, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = map_tensors(_contiguous, (args, kwargs))
    return run(*args, **kwargs)


def _with_contiguous_output(run: Run, /, *args: Any, **kwargs: Any) -> Any:
    return map_tensors(_contiguous, run(*args, **kwargs))
