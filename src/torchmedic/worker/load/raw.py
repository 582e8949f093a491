"""A layout as users set it: on the model and its input, with none of our guards."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from torchmedic.calls.layout import FORMATS
from torchmedic.calls.trees import map_tensors
from torchmedic.catalog.knobs import active, get_knob
from torchmedic.core.errors import Unavailable
from torchmedic.records.run import Knobs, Value, Variant
from torchmedic.runtime import interception
from torchmedic.runtime.copying import RECIPE_ATTRIBUTE
from torchmedic.runtime.model import runtime_of
from torchmedic.runtime.switches import fastpath_off
from torchmedic.runtime.tuning import Tuning, tune
from torchmedic.worker.call import Call
from torchmedic.worker.settling import UNCHECKED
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


def build(model: nn.Module, variant: Variant) -> nn.Module:
    """The model under `variant`. Only what torch does not have goes through graphs."""
    knobs = active(variant.knobs, process=False)
    has_own_layout = knobs.keys() & {"graph", "prepack", "fuse", "kernels"}
    root = tune(
        model, Tuning(variant if has_own_layout else variant.without("layout"), policy=UNCHECKED)
    )
    runtime = runtime_of(root)
    assert runtime
    if knobs.get("fastpath") == "off":
        runtime.contexts.append(fastpath_off)
    if knobs.get("layout") == "channels_last" and not runtime.wants_graphs:
        root._apply(lambda tensor: _convert(tensor, "channels_last"))
    return root


def set_for_good(model: nn.Module) -> None:
    """Set the model's switches for the life of this process, and so off the clock."""
    runtime = runtime_of(model)
    if runtime is None or runtime.wants_graphs:
        return
    for context in runtime.contexts:
        _FOR_GOOD.enter_context(context())
    runtime.contexts = []
    if "dtype" not in vars(model)[RECIPE_ATTRIBUTE].tuning.variant.knobs:
        for module in model.modules():
            del interception.servers[id(module)]
