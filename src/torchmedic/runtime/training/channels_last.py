"""Channels-last activations for a model that trains, on weights that stay contiguous.

torch runs a conv channels-last if its input is, and converts the weight for that one call.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.calls.layout import FORMATS, OutputLayout, is_channels_last, with_plain_strides
from torchmedic.calls.trees import map_tensors, tensors
from torchmedic.core.errors import Unavailable
from torchmedic.runtime.entry import Run
from torchmedic.runtime.layout_leaks import python_may_leak
from torchmedic.runtime.packed import has_narrow_fault, has_wide_padding
from torchmedic.runtime.plan import Plan

_CONVS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)
# These draw their random numbers in memory order, so a seed would drop other elements.
_RANDOM = (nn.Dropout, nn.AlphaDropout, nn.RReLU)
# The floats in an AVX2 register.
_LANES = 8


def to_channels_last(plan: Plan) -> None:
    if any(map(is_channels_last, plan.root.parameters())):
        raise Unavailable("the model's weights are channels-last already")
    if not any(isinstance(module, _CONVS) for module in plan.names):
        raise Unavailable("the model has no conv layer to convert")
    plan.entry.layout = _OutputLayout(plan.hint("", "output_order", []), channels_last=False)
    for module, name in plan.names.items():
        hidden = plan.left_alone(name) or _must_not_see_it(module)
        if isinstance(module, _CONVS) and not hidden:
            plan.wrap(module, functools.partial(_ChannelsLastConv, module))
        if hidden:
            plan.wrap(module, lambda run: functools.partial(plan.entry.run_on_contiguous, run))
        if plan.hint(name, "output"):
            plan.wrap(module, lambda run: functools.partial(_with_contiguous_output, run))


def _must_not_see_it(module: nn.Module) -> bool:
    scripted = any(isinstance(child, torch.jit.ScriptModule) for child in module.children())
    return scripted or isinstance(module, _RANDOM) or python_may_leak(module)


def _may_meet_a_fault(conv: Any, width: int) -> bool:
    """Where oneDNN's channels-last kernels are known to crash or to give garbage."""
    if conv.transposed:
        return False
    window = conv.dilation[-1] * (conv.kernel_size[-1] - 1) + 1
    narrow = has_narrow_fault(conv) and width < window + conv.stride[-1]
    # The backward pass of a strided 1x1 conv, under AVX2.
    pointwise = max(conv.kernel_size) == 1 and max(conv.stride) > 1 and conv.in_channels % _LANES
    return bool(narrow or pointwise or has_wide_padding(conv))


class _ChannelsLastConv:
    def __init__(self, conv: Any, run: Run) -> None:
        self.conv, self.run = conv, run
        taps = math.prod(conv.kernel_size)
        weights = conv.in_channels * conv.out_channels // conv.groups * taps
        # On fewer inputs than weights, as in a network's last stages, converting the weights costs
        # more than the layout gains. Those of a 1x1 conv are the same in both layouts.
        self.least_elements = weights if taps > 1 else 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not (args and self._is_batch(args[0])):
            return self.run(*args, **kwargs)
        batch, *rest = args
        if batch.numel() < self.least_elements or _may_meet_a_fault(self.conv, batch.shape[-1]):
            converted = with_plain_strides(batch)
        else:
            converted = batch.to(memory_format=FORMATS[batch.dim()])
        if is_channels_last(converted) != is_channels_last(batch):
            _give_gradient_the_layout_of(batch, converted)
        output = self.run(converted, *rest, **kwargs)
        node = output.grad_fn if isinstance(output, Tensor) else None
        if node is not None and node.name() == "ConvolutionBackward0":
            node.register_hook(_contiguous_weight_gradient)
        return output

    def _is_batch(self, value: Any) -> bool:
        dense = isinstance(value, Tensor) and value.is_cpu and value.layout == torch.strided
        return dense and not value.is_nested and value.dim() == len(self.conv.kernel_size) + 2


class _OutputLayout(OutputLayout):
    def restore(self, output: Any, given: Any, skipped: tuple[int, ...], is_root: bool) -> Any:
        for tensor in filter(is_channels_last, tensors(output)):
            _give_gradient_the_layout_of(tensor, tensor)
        return super().restore(output, given, skipped, is_root)


def _give_gradient_the_layout_of(like: Tensor, tensor: Tensor) -> None:
    """Autograd does not convert back, and a backward kernel is slow on operands of two layouts."""
    layout = FORMATS[like.dim()] if is_channels_last(like) else torch.contiguous_format

    def convert(gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else gradient.contiguous(memory_format=layout)

    if tensor.grad_fn is not None:
        tensor.register_hook(convert)


def _contiguous_weight_gradient(gradients: Any, received: Any) -> Any:
    """`backward` would see to that itself, but not `torch.autograd.grad` or a weight's hooks."""
    of_input, of_weight, of_bias = gradients
    return of_input, None if of_weight is None else with_plain_strides(of_weight), of_bias


def _with_contiguous_output(run: Run, /, *args: Any, **kwargs: Any) -> Any:
    return map_tensors(Tensor.contiguous, run(*args, **kwargs))
