"""A conv or linear layer, with whatever was folded into it, on a kernel from the registry."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmedic.calls.layout import FORMATS, is_channels_last, with_plain_strides
from torchmedic.kernels.eager import TorchKernel
from torchmedic.kernels.kernel import Kernel
from torchmedic.kernels.operation import NO_ACTIVATION, Activation, Geometry, Operation
from torchmedic.kernels.registry import select
from torchmedic.runtime import placeholder
from torchmedic.runtime.guards import Guards
from torchmedic.runtime.structure import CONVS, TransposedLinear, outputs_first

_build_lock = threading.RLock()
_CONV_SETTINGS = (
    "stride",
    "padding",
    "dilation",
    "groups",
    "padding_mode",
    "_reversed_padding_repeated_twice",
)
# Weights that were folded with a smaller scale may have underflowed, and cannot be unfolded.
_MIN_UNFOLDABLE_SCALE = 1e-20


@dataclass(frozen=True, eq=False)
class Norm:
    """A batch norm on its running statistics."""

    mean: Tensor
    variance: Tensor
    gain: Tensor | None
    bias: Tensor | None
    eps: float
    # torch updates the statistics without counting that as a write, but it does count this one.
    batches_tracked: Tensor | None

    @property
    def tensors(self) -> list[Tensor]:
        parts = self.mean, self.variance, self.gain, self.bias, self.batches_tracked
        return [tensor for tensor in parts if tensor is not None]

    def scale_and_shift(self) -> tuple[Tensor, Tensor]:
        """The norm as `y * scale + shift`, in float64."""
        scale = (self.variance.detach().double() + self.eps).rsqrt()
        if self.gain is not None:
            scale = scale * self.gain.detach()
        shift = -self.mean.detach() * scale
        return scale, shift if self.bias is None else shift + self.bias.detach()


@dataclass(frozen=True)
class LayerOptions:
    """How the recipe wants a layer to run."""

    families: Sequence[str]
    prepack: bool
    channels_last: bool
    # Whether the module may give up its own copy of the weight.
    release_weight: bool
    # The recipe's hints.
    kernel_name: str | None
    input_shape: Sequence[int] | None
    # A kernel that a pass brings along, in place of the registry's choice.
    kind: type[Kernel] | None


class PackedLayer:
    """Computes `activation(norm(module(x)) + residual)`. The kernel is built on first use.

    It is right for as long as `guards` hold. A 1-D conv runs as a 2-D one of height 1, since
    only that has channels-last kernels.
    """

    def __init__(
        self,
        name: str,
        module: Any,
        options: LayerOptions,
        norm: Norm | None = None,
        activation: Activation = NO_ACTIVATION,
    ) -> None:
        self.name, self.module, self.options = name, module, options
        self.norm, self.activation = norm, activation
        self.guards = Guards()
        self.add_guards(self.guards)
        self._weight, self._bias = module.weight, module.bias
        # The rank of a conv's batched input. It is 2 for a linear layer, which takes any.
        self.rank: int = module.weight.dim()
        self.dtype: torch.dtype = module.weight.dtype
        self.geometry: Geometry | None = None
        self.outer_padding: list[int] | None = None
        if self.rank > 2:
            self.geometry, self.outer_padding = conv_geometry(module)
            self._padding_mode = module.padding_mode.replace("zeros", "constant")
            self._min_width = _min_safe_width(module, self.geometry)
        self._channels_last = options.channels_last or is_channels_last(
            placeholder.values(self._weight)
        )
        self._scale: Tensor | None = None
        self._kernel: Kernel | None = None

    def add_guards(self, guards: Guards) -> None:
        """Guard all that the packed form depends on."""
        module = self.module
        guards.attribute(guards.type_of(module), "forward")
        for name in ("weight", "bias"):
            tensor = guards.item(module._parameters, name)
            if isinstance(tensor, Tensor):
                guards.values_of(tensor)
        if isinstance(module, TransposedLinear):
            guards.item(vars(module), "nf")
        for name in _CONV_SETTINGS if isinstance(module, CONVS) else ():
            guards.item(vars(module), name)
        for tensor in self.norm.tensors if self.norm else ():
            guards.values_of(tensor)

    @property
    def is_built(self) -> bool:
        return self._kernel is not None

    @property
    def kernel(self) -> Kernel:
        return self._kernel or self.build()

    def build(self) -> Kernel:
        with _build_lock:
            if self._kernel is None:
                self.use(self.options.kind)
        assert self._kernel is not None
        return self._kernel

    def operation(self) -> Operation:
        """What the kernel is asked to compute, with the norm folded in."""
        weight = placeholder.values(self._weight)
        if isinstance(self.module, TransposedLinear):
            weight = weight.T.contiguous()
        bias = None if self._bias is None else self._bias.detach().contiguous()
        if self.norm:
            scale, shift = self.norm.scale_and_shift()
            bias = (shift if bias is None else bias * scale + shift).to(self.dtype)
            wide = torch.promote_types(self.dtype, torch.float32)
            self._scale = scale.to(wide).reshape(-1, *[1] * (self.rank - 1))
            weight = (weight * self._scale).to(self.dtype)
        if self.rank == 3:
            weight = weight.unsqueeze(2)
        if self.rank > 2 and self.options.channels_last:
            weight = weight.to(memory_format=FORMATS[weight.dim()])
        return Operation(weight, bias, self.geometry, self.activation, self._kernel_input_shape())

    def use(self, kind: type[Kernel] | None) -> None:
        """Run on a kernel of this kind from now on. None stands for the registry's choice."""
        options = self.options
        with _build_lock, torch.inference_mode(False), torch.no_grad():
            operation = self.operation()
            kind = kind or select(operation, options.families, options.kernel_name)
            self._kernel = kind(operation, options.prepack)
            if options.release_weight and self._can_unfold():
                placeholder.release(self._weight, self._unpack)

    def run(
        self, x: Tensor, residual: Tensor | None = None, may_overwrite_residual: bool = False
    ) -> Tensor | None:
        """The result, or None for an input that must go to the module itself."""
        kernel = self._kernel or self.build()
        if self.rank == 2:
            # A norm looks for channels in dimension 1, and a linear layer has them last.
            if self.norm and x.dim() != 2:
                return None
            return kernel.run(x, residual, may_overwrite_residual)

        if x.dim() != self.rank:
            return None
        channels_last = self._channels_last or is_channels_last(x)
        if self.outer_padding:
            x = F.pad(x, self.outer_padding, self._padding_mode)
        if x.shape[-1] < self._min_width and kernel.family != "native" and not x.is_mkldnn:
            operation = self.operation()
            kernel = TorchKernel(replace(operation, weight=with_plain_strides(operation.weight)))
            x = with_plain_strides(x)
        if self.rank == 3:
            if residual is not None and residual.dim() != 3:
                return None
            residual = None if residual is None else residual.unsqueeze(2)
            output = kernel.run(x.unsqueeze(2), residual, may_overwrite_residual)
            output = None if output is None else output.squeeze(2)
        else:
            output = kernel.run(x, residual, may_overwrite_residual)
        if output is None or channels_last or output.is_mkldnn:
            return output
        return output.contiguous()

    def _kernel_input_shape(self) -> list[int] | None:
        if self.options.input_shape is None:
            return None
        sizes = list(self.options.input_shape)
        if len(sizes) == self.rank - 1:
            sizes.insert(0, 1)
        for index, extra in enumerate(self.outer_padding or []):
            sizes[-1 - index // 2] += extra
        return [*sizes[:2], 1, sizes[2]] if self.rank == 3 else sizes

    def _can_unfold(self) -> bool:
        if self._scale is None:
            return True
        usable = self._scale.isfinite() & (self._scale.abs() > _MIN_UNFOLDABLE_SCALE)
        return self.dtype != torch.float16 and bool(usable.all())

    def _unpack(self) -> Tensor:
        assert self._kernel is not None
        weight = self._kernel.weight()
        if self.rank > 2:
            weight = weight.reshape(self._weight.shape)
        if self._scale is not None:
            weight = (weight / self._scale).to(self.dtype)
        return outputs_first(self.module, weight).contiguous()


def has_narrow_fault(conv: Any) -> bool:
    """Whether oneDNN's channels-last kernel may give garbage for an output one column wide."""
    return bool(conv.in_channels == conv.groups and conv.stride[-1] > 1)


def _min_safe_width(conv: Any, geometry: Geometry) -> int:
    """The narrowest input with two columns of output, for a conv that has that fault."""
    if not has_narrow_fault(conv):
        return 0
    window: int = geometry.dilation[-1] * (conv.kernel_size[-1] - 1) + 1
    return window + geometry.stride[-1] - 2 * geometry.padding[-1]


def has_wide_padding(conv: Any) -> bool:
    """Whether some windows lie wholly in the padding. oneDNN's channels-last convs crash then."""
    sides = conv._reversed_padding_repeated_twice[::-2]
    dimensions = zip(sides, conv.kernel_size, conv.dilation, strict=True)
    return any(padding > dilation * (taps - 1) for padding, taps, dilation in dimensions)


def conv_geometry(conv: Any) -> tuple[Geometry, list[int] | None]:
    """What the kernel does, and the padding that must be added before it, in F.pad's order."""
    sides = list(conv._reversed_padding_repeated_twice)
    if conv.padding_mode == "zeros" and not isinstance(conv.padding, str):
        # torch reads `padding` itself here, which the user may have set since.
        sides = [size for size in reversed(conv.padding) for _ in range(2)]
    padding, outer = sides[::-2], None
    # Kernels pad only with zeros, and both sides alike.
    if conv.padding_mode != "zeros" or sides[::2] != sides[1::2] or has_wide_padding(conv):
        padding, outer = [0] * len(padding), sides
    stride, dilation = list(conv.stride), list(conv.dilation)
    if len(stride) == 1:
        padding, stride, dilation = [0, *padding], [1, *stride], [1, *dilation]
    return Geometry(tuple(padding), tuple(stride), tuple(dilation), conv.groups), outer
