"""Channels-last activations for a model that trains, on weights that stay contiguous.

torch runs a conv channels-last if its input is, and converts the weight for that one call.
"""

import math
import threading
import weakref
from operator import is_not
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.calls.layout import (
    FORMATS,
    OutputLayout,
    has_channels_innermost,
    is_channels_last,
    is_dense,
    with_plain_strides,
)
from torchmedic.calls.trees import map_tensors, tensors
from torchmedic.core.errors import Unavailable
from torchmedic.runtime.model import Run, Runtime
from torchmedic.runtime.training.layout_leaks import python_may_leak

_CONVS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)
# These draw their random numbers in memory order, so a seed would drop other elements.
_RANDOM = (nn.Dropout, nn.AlphaDropout, nn.RReLU)
# The floats in an AVX2 register.
_LANES = 8


class _Thread(threading.local):
    # Whether the code that is running must get contiguous tensors from the modules that it calls.
    contiguous = False


_thread = _Thread()


def to_channels_last(runtime: Runtime) -> None:
    root, hint = runtime.root, runtime.context.options.hint
    if any(map(is_channels_last, root.parameters())):
        raise Unavailable("the model's weights are channels-last already")
    if not any(isinstance(module, _CONVS) for module in root.modules()):
        raise Unavailable("the model has no conv layer to convert")
    layout = _OutputLayout(hint("", "output_order", []), channels_last=False)

    runtime.wrappers.append(_unless_traced(_Leaving(layout, is_root=False, hooks=None)))
    for name, module in root.named_modules():
        wrappers: list[Any] = []
        if not hint(name, "rewrite", True) or _must_not_see_it(module):
            wrappers.append(_on_contiguous)
        elif isinstance(module, _CONVS):
            wrappers.append(_ChannelsLastConv(module))
        if runtime.context.options.hints.get(name, {}).get("output"):
            wrappers.append(_with_contiguous_output)
        wrappers.append(_Leaving(layout, not name, module._forward_hooks if name else None))
        for wrapper in wrappers:
            runtime.wrap(module, _unless_traced(wrapper))


def _unless_traced(wrapper: Any) -> Any:
    """What a program exports or transforms must hold none of our conversions."""
    return lambda run, args, kwargs: (
        run(*args, **kwargs)
        if torch._C._is_tracing() or torch.compiler.is_compiling()
        else wrapper(run, args, kwargs)
    )


class _Leaving:
    """Gives outputs their layout back where they reach the user's code.

    With `hooks` it is for an inner module, whose output only some callers and those hooks can see.
    """

    def __init__(self, layout: OutputLayout, is_root: bool, hooks: dict[int, Any] | None) -> None:
        self.layout, self.is_root, self.hooks = layout, is_root, hooks

    def __call__(self, run: Run, args: Any, kwargs: Any) -> Any:
        is_seen = self.hooks is None or self.hooks or _thread.contiguous
        before, _thread.contiguous = _thread.contiguous, False
        try:
            output = run(*args, **kwargs)
        finally:
            _thread.contiguous = before
        if not is_seen or self.layout.is_usual(output, self.is_root):
            return output
        given = (args, kwargs) if self.hooks is None else ()
        return self.layout.restore(
            output, given, tuple(map(id, (*args, *kwargs.values()))), self.is_root
        )


def _on_contiguous(run: Run, args: Any, kwargs: Any) -> Any:
    """Run Python that could notice the layout, on contiguous tensors only."""
    copies: dict[int, tuple[Tensor, Tensor]] = {}

    def contiguous(value: Any) -> Any:
        if type(value) in (tuple, list):
            items = list(map(contiguous, value))
            return type(value)(items) if any(map(is_not, items, value)) else value
        if not isinstance(value, Tensor) or not has_channels_innermost(value):
            return value
        if id(value) not in copies:
            with torch.inference_mode(False):  # So that torch counts writes to it.
                copies[id(value)] = value, value.contiguous()
        return copies[id(value)][1]

    args, kwargs = contiguous(args), {name: contiguous(v) for name, v in kwargs.items()}
    before, _thread.contiguous = _thread.contiguous, True
    try:
        return run(*args, **kwargs)
    finally:
        _thread.contiguous = before
        for original, copy in copies.values():
            if copy._version:
                original.copy_(copy)


def _must_not_see_it(module: nn.Module) -> bool:
    scripted = any(isinstance(child, torch.jit.ScriptModule) for child in module.children())
    return scripted or isinstance(module, _RANDOM) or python_may_leak(module)


def _may_meet_a_fault(conv: Any, width: int) -> bool:
    """Where oneDNN's channels-last kernels are known to crash or to give garbage."""
    if conv.transposed:
        return False
    window = conv.dilation[-1] * (conv.kernel_size[-1] - 1) + 1
    narrow = (
        conv.in_channels == conv.groups and conv.stride[-1] > 1 and width < window + conv.stride[-1]
    )
    # The backward pass of a strided 1x1 conv, under AVX2.
    pointwise = max(conv.kernel_size) == 1 and max(conv.stride) > 1 and conv.in_channels % _LANES
    axes = zip(
        conv._reversed_padding_repeated_twice[::-2], conv.kernel_size, conv.dilation, strict=True
    )
    is_wide = any(padding > dilation * (taps - 1) for padding, taps, dilation in axes)
    return bool(narrow or pointwise or is_wide)


class _ChannelsLastConv:
    def __init__(self, conv: Any) -> None:
        self.conv = weakref.proxy(conv)
        taps = math.prod(conv.kernel_size)
        weights = conv.in_channels * conv.out_channels // conv.groups * taps
        # On fewer inputs than weights, as in a network's last stages, converting the weights costs
        # more than the layout gains. Those of a 1x1 conv are the same in both layouts.
        self.least_elements = weights if taps > 1 else 0

    def __call__(self, run: Run, args: Any, kwargs: Any) -> Any:
        if not (args and self._is_batch(args[0])):
            return run(*args, **kwargs)
        batch, *rest = args
        if batch.numel() < self.least_elements or _may_meet_a_fault(self.conv, batch.shape[-1]):
            converted = with_plain_strides(batch)
        else:
            converted = batch.to(memory_format=FORMATS[batch.dim()])
        if is_channels_last(converted) != is_channels_last(batch):
            _give_gradient_the_layout_of(batch, converted)
        output = run(converted, *rest, **kwargs)
        node = output.grad_fn if isinstance(output, Tensor) else None
        if node is not None and node.name() == "ConvolutionBackward0":
            node.register_hook(_contiguous_weight_gradient)
        return output

    def _is_batch(self, value: Any) -> bool:
        return is_dense(value) and value.is_cpu and value.dim() == len(self.conv.kernel_size) + 2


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


def _with_contiguous_output(run: Run, args: Any, kwargs: Any) -> Any:
    return map_tensors(Tensor.contiguous, run(*args, **kwargs))
