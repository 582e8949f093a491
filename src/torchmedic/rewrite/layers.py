"""Conv and linear layers that pack their weights and absorb the operators after them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchmedic.rewrite import private
from torchmedic.rewrite.activations import Activation
from torchmedic.rewrite.packing import Packing
from torchmedic.rewrite.plan import Plan

CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Layer(nn.Module):
    """`activation(layer(x) + residual)`, on the kernel named by `kernel`.

    A subclass gives the plain operator, and a faster one for the inputs that it `accepts`.
    """

    def __init__(self, source: Any, shape: Sequence[int] | None, kernel: str) -> None:
        super().__init__()
        # Code that was not traced may read out_channels and the like.
        vars(self).update({k: v for k, v in vars(source).items() if not k.startswith("_")})
        self.stored: Tensor = source.weight.detach()
        self.bias: Tensor | None = None if source.bias is None else source.bias.detach()
        self.shape = shape
        self.kernel = kernel
        self.activation = Activation()
        # The rank for which a folded batch norm is valid.
        self.required_rank: int | None = None
        self.may_overwrite_residual = False
        self.prepacked = False
        self.packing: Packing | None = None

    @property
    def unpacked(self) -> Tensor:
        return self.stored.to_dense() if self.stored.is_mkldnn else self.stored

    @property
    def weight(self) -> Tensor:
        return self.unpacked

    def fold(self, scale: Tensor, shift: Tensor, rank: int) -> None:
        """Absorb `y * scale + shift`, given per output channel in float64."""
        weight = self.stored
        wide = torch.promote_types(weight.dtype, torch.float32)
        per_channel = scale.to(wide).reshape(-1, *[1] * (weight.dim() - 1))
        self.stored = (weight * per_channel).to(weight.dtype)
        self.bias = (shift if self.bias is None else self.bias * scale + shift).to(weight.dtype)
        self.required_rank = rank

    def prepack(self) -> None:
        """Pack for the hinted shape or, with no hint, for the first shape that comes."""
        self.prepacked = True
        if self.shape is not None:
            self.stored = self.pack(self.unpacked, self.shape)

    def forward(self, input: Tensor, residual: Any = None) -> Tensor:
        if self.required_rank not in (None, input.dim()):
            raise ValueError(f"expected {self.required_rank}D input (got {input.dim()}D input)")
        usable = input.dtype == self.stored.dtype and input.numel() > 0
        if self.kernel == "torch" or not (usable and self.accepts(input)):
            return self.complete(self.plain(input), residual)
        if self.prepacked and self.shape is None:
            self.shape = tuple(input.shape)
            self.prepack()
        return self.fast(input, residual)

    def complete(self, output: Tensor, residual: Any) -> Tensor:
        """Add the residual and apply the activation, for a kernel that did neither."""
        if residual is not None:
            output = output.add_(residual) if _alike(output, residual) else output + residual
        return self.activation.apply_(output)

    def pack_conv(self, weight: Tensor, geometry: private.Geometry, shape: Sequence[int]) -> Tensor:
        self.packing = Packing.now(geometry, shape)
        return self.packing.pack(weight)

    def suits(self, shape: tuple[int, ...]) -> bool:
        """Whether oneDNN's conv takes `stored` as it is for an input of `shape`."""
        stored = self.stored
        return self.packing is None or not stored.is_mkldnn or self.packing.suits(stored, shape)

    def weight_for(self, x: Tensor) -> Tensor:
        return self.stored if self.suits(x.shape) else self.stored.to_dense()

    def accepts(self, x: Tensor) -> bool:
        raise NotImplementedError

    def pack(self, weight: Tensor, shape: Sequence[int]) -> Tensor:
        raise NotImplementedError

    def plain(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def fast(self, x: Tensor, residual: Any) -> Tensor:
        raise NotImplementedError

    # Packed tensors can be neither copied nor pickled, and they fit only the CPU that made them.
    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"stored": self.unpacked}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.prepacked:
            self.prepack()


def _alike(tensor: Tensor, other: Any) -> bool:
    return isinstance(other, Tensor) and (other.shape, other.dtype) == (tensor.shape, tensor.dtype)


class Linear(Layer):
    in_features: int

    def accepts(self, x: Tensor) -> bool:
        return x.dim() > 1 and x.shape[-1] == self.in_features and not x.is_sparse

    def pack(self, weight: Tensor, shape: Sequence[int]) -> Tensor:
        packed: Tensor = private.pack_linear(weight.contiguous(), math.prod(shape[:-1]))
        return packed

    def plain(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def product(self, x: Tensor, post: private.PostOp) -> Any:
        return private.linear(x, self.stored, self.bias, post)

    def fast(self, x: Tensor, residual: Any) -> Tensor:
        inside = self.activation if residual is None else Activation()
        output: Tensor = self.product(x.contiguous(), inside.post_op)
        return output if residual is None else self.complete(output, residual)


class LinearAsConv(Linear):
    """On oneDNN's 1x1 conv, which on some CPUs beats its matrix product."""

    _GEOMETRY = ([0, 0], [1, 1], [1, 1], 1)

    @property
    def unpacked(self) -> Tensor:
        return super().unpacked.flatten(1)

    def pack(self, weight: Tensor, shape: Sequence[int]) -> Tensor:
        sizes = [1, self.in_features, 1, math.prod(shape[:-1])]
        return self.pack_conv(weight[:, :, None, None], self._GEOMETRY, sizes)

    def product(self, x: Tensor, post: private.PostOp) -> Any:
        if not self.stored.is_mkldnn:
            return super().product(x, post)
        row = x.view(1, 1, -1, self.in_features).permute(0, 3, 1, 2)
        output = private.conv(row, self.weight_for(row), self.bias, self._GEOMETRY, post)
        return output.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


class Conv(Layer):
    """A 1-D conv runs as a 2-D one of height 1, since only that has a channels-last kernel."""

    in_channels: int
    out_channels: int
    kernel_size: tuple[int, ...]
    padding_mode: str

    def __init__(self, source: Any, shape: Sequence[int] | None, kernel: str) -> None:
        super().__init__(source, shape, kernel)
        self.rank = self.stored.dim()
        self.contiguous_output = True
        sides = list(source._reversed_padding_repeated_twice)
        padding = sides[::-2]
        # The kernels pad only with zeros, and both sides alike.
        self.outer_padding = None
        if self.padding_mode != "zeros" or sides[::2] != sides[1::2]:
            self.outer_padding, padding = sides, [0] * len(padding)
        self.geometry = (padding, list(source.stride), list(source.dilation), source.groups)
        if self.rank == 3:
            self.stored = self.stored.unsqueeze(2)
            self.geometry = (
                [0, *padding],
                [1, *source.stride],
                [1, *source.dilation],
                source.groups,
            )

    def accepts(self, x: Tensor) -> bool:
        return x.dim() == self.rank and x.shape[1] == self.in_channels

    def prepare(self, x: Tensor) -> Tensor:
        if self.outer_padding:
            x = F.pad(x, self.outer_padding, self.padding_mode.replace("zeros", "constant"))
        return x.unsqueeze(-2) if self.rank == 3 else x

    def kernel_input_shape(self, shape: Sequence[int]) -> list[int]:
        sizes = list(shape) if len(shape) == self.rank else [1, *shape]
        for index, extra in enumerate(self.outer_padding or []):
            sizes[-1 - index // 2] += extra
        return [*sizes[:2], 1, sizes[2]] if self.rank == 3 else sizes

    def pack(self, weight: Tensor, shape: Sequence[int]) -> Tensor:
        return self.pack_conv(weight, self.geometry, self.kernel_input_shape(shape))

    def plain(self, x: Tensor) -> Tensor:
        padding, stride, dilation, groups = self.geometry
        conv = F.conv3d if self.rank == 5 else F.conv2d
        output = conv(self.prepare(x), self.weight, self.bias, stride, padding, dilation, groups)
        return output.squeeze(-2) if self.rank == 3 else output

    def fast(self, x: Tensor, residual: Any) -> Tensor:
        x = self.prepare(x)
        weight = self.weight_for(x)
        output: Tensor
        if residual is None:
            output = private.conv(x, weight, self.bias, self.geometry, self.activation.post_op)
        elif self._can_accumulate(x, residual):
            relu = self.activation.name == "relu"
            output = private.conv_add_(residual, x, weight, self.bias, self.geometry, relu)
            return output if relu else self.activation.apply_(output)
        else:
            output = private.conv(x, weight, self.bias, self.geometry, Activation().post_op)
        if self.rank == 3:
            output = output.squeeze(-2)
        if self.contiguous_output:
            output = output.contiguous()
        return output if residual is None else self.complete(output, residual)

    def _can_accumulate(self, x: Tensor, residual: Tensor) -> bool:
        """Whether the kernel can add its output straight into `residual`."""
        if not self.may_overwrite_residual or self.contiguous_output or self.rank == 3:
            return False
        sizes = zip(x.shape[2:], self.kernel_size, *self.geometry[:3], strict=True)
        spatial = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, p, s, d in sizes]
        return (
            residual.shape == (x.shape[0], self.out_channels, *spatial)
            and residual.dtype == x.dtype
            and residual.movedim(1, -1).is_contiguous()
        )


class Absorbed(nn.Module):
    """Takes the place of a layer that now also does the work of the operators after it."""

    def __init__(self, name: str, layer: Layer) -> None:
        super().__init__()
        self.name = name
        self.layer = layer

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        raise RuntimeError(
            f"{self.name} was fused with the operators after it and cannot be called alone; "
            f'add rewrite = false under [layers."{self.name}"] in the recipe'
        )


def lower(plan: Plan, name: str) -> Layer | None:
    """A `Layer` that computes what the module `name` does, if that may be replaced."""
    source = plan.root.get_submodule(name)
    linear = LinearAsConv if plan.hint(name, "kernel") == "conv" else Linear
    kind = Conv if type(source) in CONVS else linear if type(source) is nn.Linear else None
    weight = getattr(source, "weight", None)
    if kind is None or type(weight) is not nn.Parameter or not plan.replaceable(name):
        return None
    if weight.is_sparse or weight.is_sparse_csr or weight.numel() == 0:
        return None
    onednn = private.supports(weight.dtype) and plan.knobs.get("onednn") != "off"
    kernel = "onednn" if onednn and plan.hint(name, "kernel") != "torch" else "torch"
    return kind(source, plan.hint(name, "shape"), kernel)
