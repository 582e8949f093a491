"""Puts conv and linear layers on kernels."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchmedic.core.errors import TorchmedicError, Unavailable
from torchmedic.kernels.onednn import operators
from torchmedic.kernels.operation import NO_ACTIVATION, Activation
from torchmedic.runtime import parametrizations
from torchmedic.runtime.entry import Run
from torchmedic.runtime.overrides import is_plain, need_gradients, torch_intervenes
from torchmedic.runtime.packed import LayerOptions, Norm, PackedLayer
from torchmedic.runtime.placeholder import Placeholder
from torchmedic.runtime.plan import Plan
from torchmedic.runtime.structure import CONVS, LINEARS, TransposedLinear
from torchmedic.workloads.shapes import MAX_TENSOR_BYTES

LAYERS: tuple[type[nn.Module], ...] = (*CONVS, *LINEARS)


def obstacle(plan: Plan, module: nn.Module) -> str | None:
    """Why a conv or linear layer cannot go on a kernel."""
    name, weight = plan.names[module], module._parameters.get("weight")
    own_forward = vars(module).get("forward")
    if plan.left_alone(name):
        return "the recipe leaves it alone"
    if weight is None or "bias" not in module._parameters:
        method = parametrizations.describe(module)
        return (
            f"its weight is recomputed by {method}, which parametrizations=fold folds"
            if method
            else "its weight is no parameter"
        )
    if type(module) not in LAYERS and not isinstance(module, TransposedLinear):
        return f"it is a {type(module).__name__}, a subclass that may compute something else"
    if getattr(own_forward, "own", own_forward) is not None:
        return "it has a forward of its own"
    if type(weight) not in (nn.Parameter, Placeholder) or not weight.is_cpu:
        return "its weight is no ordinary CPU tensor"
    if weight.layout != torch.strided or weight.numel() == 0 or not weight.is_floating_point():
        return "its weight is no dense float tensor"
    is_native = "native" in plan.families or plan.knobs.get("quantize", "off") != "off"
    if module in plan.tied and not is_native:
        return "its weight is tied to another layer's, so packing it would take a second copy"
    if module in plan.inside_builtin:
        return "it is inside one of torch's own layers, which reads its weight directly"
    return None


def swap_layers(
    plan: Plan,
    kinds: tuple[type[nn.Module], ...] = LAYERS,
    accept: Callable[[Any], bool] = lambda module: True,
) -> list[nn.Module]:
    """Put on a kernel each layer of these kinds that can go on one, and return those."""
    swapped = []
    for module, name in plan.names.items():
        if not isinstance(module, kinds):
            continue
        if reason := obstacle(plan, module):
            plan.reasons[name] = reason
        elif accept(module):
            plan.reasons.pop(name, None)
            swapped.append(module)
    plan.swapped.update(swapped)
    return swapped


def require_onednn(plan: Plan) -> None:
    if plan.knobs.get("onednn") == "off":
        raise Unavailable("it needs oneDNN, and onednn=off")
    if not operators.supports(torch.float32):
        raise Unavailable(f"torch {torch.__version__} lacks the oneDNN operators here")


def no_layers(plan: Plan, lack: str) -> Unavailable:
    """The error for a pass that found no layer, with the commonest reason for that."""
    for reason, count in Counter(plan.reasons.values()).most_common(1):
        example = next(name for name in plan.reasons if plan.reasons[name] == reason)
        others = f" and {count - 1} more" if count > 1 else ""
        return Unavailable(f"{lack} ({example or 'the model'}{others}: {reason})")
    return Unavailable(lack)


def packed_layer(
    plan: Plan, module: Any, norm: Norm | None = None, activation: Activation = NO_ACTIVATION
) -> PackedLayer:
    """`module` with these folded in. All graphs that ask for the same share one kernel."""
    known = plan.packed.setdefault(module, [])
    for layer in known:
        same = layer.activation == activation and _identity(layer.norm) == _identity(norm)
        if same and layer.guards.hold():
            return layer
    name = plan.names[module]
    # Under channels_last alone, only a 1-D conv needs another kernel than torch's.
    needs_kernel = plan.prepack or "fuse" in plan.graph_passes or type(module) is nn.Conv1d
    options = LayerOptions(
        families=plan.families if needs_kernel else (),
        prepack=plan.prepack,
        channels_last=plan.knobs.get("layout") == "channels_last",
        release_weight=not (plan.inplace or module in plan.tied or module in plan.keeps_weight),
        kernel_name=plan.hint(name, "kernel"),
        input_shape=_input_shape(module, name, plan.hint(name, "shape")),
        kind=plan.kinds.get(module),
    )
    known.append(PackedLayer(name, module, options, norm, activation))
    return known[-1]


def _identity(norm: Norm | None) -> Any:
    return norm and (id(norm.mean), id(norm.variance), id(norm.gain), id(norm.bias), norm.eps)


def _input_shape(module: Any, name: str, shape: list[int] | None) -> list[int] | None:
    if shape is None:
        return None
    if module.weight.dim() == 2:
        inputs = module.weight.shape[0 if isinstance(module, TransposedLinear) else 1]
        fits = bool(shape) and shape[-1] == inputs
    else:
        spatial = len(module.kernel_size)
        fits = len(shape) - spatial in (1, 2) and shape[-spatial - 1] == module.in_channels
        sides = module._reversed_padding_repeated_twice[::-1]
        fits = fits and all(
            shape[dim - spatial] + sides[2 * dim] + sides[2 * dim + 1]
            > module.dilation[dim] * (module.kernel_size[dim] - 1)
            for dim in range(spatial)
        )
    if not fits or math.prod(shape) * module.weight.element_size() > MAX_TENSOR_BYTES:
        raise TorchmedicError(
            f'shape = {list(shape)} in [layers."{name}"] is no input that {module} takes',
            "remove that line from the recipe, or run torchmedic doctor again",
        )
    return shape


class LayerForward:
    """The forward of a conv or linear layer on its own. `as_written` takes any other call."""

    def __init__(self, plan: Plan, module: nn.Module, as_written: Run) -> None:
        self.plan, self.module, self.as_written = plan, module, as_written
        self.calls = plan.entry.calls
        self.layer: PackedLayer | None = packed_layer(plan, module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and is_plain(args[0]):
            layer = self.layer or self._pack_again()
            if layer is None or not layer.guards.hold():
                self.calls.fall_back("a layer's weights or settings have changed since apply()")
            elif not torch_intervenes(self.calls) and not need_gradients(layer.guards.tensors):
                output = layer.run(args[0])
                if output is not None:
                    return output
        return self.as_written(*args, **kwargs)

    def _pack_again(self) -> PackedLayer | None:
        """After the model was copied or unpickled."""
        if not obstacle(self.plan, self.module):
            self.layer = packed_layer(self.plan, self.module)
        return self.layer

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"layer": None}
