"""Gives each product a kernel."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchmedic.graph.constants import add_constant, transposed
from torchmedic.graph.decompose.apply import arranged
from torchmedic.graph.ir import KEEP, Graph, Meta, Node
from torchmedic.graph.options import Options
from torchmedic.graph.weights import Constant, Copies
from torchmedic.kernels.eager import TorchKernel
from torchmedic.kernels.kernel import Kernel
from torchmedic.kernels.native.base import NativeKernel
from torchmedic.kernels.native.linear import DenseLinear
from torchmedic.kernels.native.quantized import CONV_KERNELS, LINEAR_KERNELS, QuantizedKernel
from torchmedic.kernels.native.transposed import TransposedConv
from torchmedic.kernels.onednn import operators as onednn
from torchmedic.kernels.onednn.conv import BlockedConv
from torchmedic.kernels.operation import Geometry, Operation
from torchmedic.kernels.registry import select
from torchmedic.kernels.sparse import CsrProduct

# With fewer, as in a network's first conv, int8 loses much and gains nothing.
_MIN_QUANTIZED_CHANNELS = 8
# A layer that widens this much gives a vocabulary's logits, which 4-bit weights harm most.
_HEAD_RATIO = 16
_MIN_WINOGRAD_CHANNELS = 32
# Even where memory is spared, a weight up to this size may be kept in a larger form.
_SMALL_WEIGHTS = 150_000


@dataclass(frozen=True, eq=False)
class Layer:
    """A product on its kernel, as profiles and checks see it."""

    name: str
    kernel: Kernel
    weight: Constant
    # What it computes in under `quantize`. None if it cannot be quantised.
    precision: str | None


def _operation(node: Node, dtype: torch.dtype, scaled: bool = True) -> Operation:
    """A 1-D conv runs as a 2-D one of height 1, since only that has channels-last kernels."""
    weight, scale, bias = (each and each.target.tensor for each in node.args[1:4])
    geometry: Geometry | None = node.target
    shape = node.kwargs["input"].shape
    if "transposed" in node.kwargs:
        weight = weight.transpose(0, 1)
    if scaled and scale is not None:
        weight = weight * scale.view(-1, *[1] * (weight.dim() - 1))
    if geometry and weight.dim() == 3:
        weight, shape = weight.unsqueeze(2), (*shape[:2], 1, shape[2])
        padding, stride, dilation, groups = geometry
        geometry = Geometry((0, *padding), (1, *stride), (1, *dilation), groups)
    bias = None if bias is None else bias.to(dtype, copy=True)
    return Operation(weight.to(dtype), bias, geometry, shape)


def _meets_a_fault(operation: Operation) -> bool:
    """oneDNN's channels-last convs crash where a window lies wholly in the padding, and give
    garbage for one input channel a group and one output column.
    """
    if operation.geometry is None:
        return False
    padding, stride, dilation, groups = operation.geometry
    axes = zip(padding, dilation, operation.weight.shape[2:], strict=True)
    is_wide = any(side > step * (taps - 1) for side, step, taps in axes)
    return is_wide or (groups == operation.in_channels and stride[-1] > 1)


class _Chooser:
    def __init__(self, graph: Graph, options: Options, copies: Copies) -> None:
        self.graph, self.options, self.copies = graph, options, copies
        self.layers: list[Layer] = []

    def __call__(self, node: Node) -> Any:
        if node.op != "product":
            return KEEP
        name, weight = node.place.module, node.args[1]
        kind, dtype, precision = self._choose(node)
        kernel = self._build(node, kind, dtype)
        layer = Layer(name, kernel, weight.target, precision)
        self.layers.append(layer)
        x, _, _, bias, residual = node.args
        fields = {"activation": node.activation, "kwargs": {"layers": [layer]}}
        if isinstance(kernel, DenseLinear):
            if kind is DenseLinear:
                columns = transposed(self.graph, self.copies, weight)
            else:
                columns = add_constant(self.graph, Constant(kernel, (), computed=kernel.packed.T))
            return self.graph.add("matmul", x, columns, bias, residual, **fields)
        if isinstance(kernel, NativeKernel) and node.target is None:
            return self.graph.add("packed_linear", x, residual, **fields)
        is_1d = node.target is not None and node.meta.rank == 3
        if is_1d:
            x, residual = (
                each and self._permute(each, node, 0, 1, -1, 2) for each in (x, residual)
            )
        if isinstance(kernel, NativeKernel):
            result = self.graph.add("conv", x, residual, **fields)
        else:
            result = self._in_torch(node, layer, x, residual, dtype)
        if not is_1d:
            return result
        result.meta = _as_2d(node.meta)
        return self.graph.add("select", result, 2, 0)

    def _permute(self, value: Node, node: Node, *order: int) -> Node:
        return self.graph.add("permute", value, *order, meta=_as_2d(node.meta))

    def _choose(self, node: Node) -> tuple[type[Kernel], torch.dtype, str | None]:
        options, name, dtype = self.options, node.place.module, node.args[1].meta.dtype
        if "transposed" in node.kwargs:
            return TransposedConv, torch.float32, None
        own = _operation(node, dtype, scaled=False)
        wide = replace(own, weight=torch.empty(1, dtype=torch.float32).expand(own.weight.shape))
        precision = None
        if options.precision and self._can_quantize(own, wide):
            is_head = own.out_channels >= _HEAD_RATIO * own.in_channels
            usual = "int8-weights" if options.precision == "int4" and is_head else options.precision
            precision = options.hint(name, "precision", usual)
            if precision != "float32":
                kinds: Any = CONV_KERNELS if own.geometry else LINEAR_KERNELS
                return kinds[precision], torch.float32, precision
        if options.csr and CsrProduct.supports(own):
            return CsrProduct, dtype, None
        is_2d = own.weight.dim() == 4
        if options.layout == "blocked" and is_2d and onednn.supports(dtype):
            return BlockedConv, dtype, None
        wanted = options.hints.get(name, {}).get("kernel")
        families = [
            each for each in options.families if each != "onednn" or not _meets_a_fault(own)
        ]
        if options.only_winograd and wanted is None:
            is_wide = min(own.in_channels, own.out_channels) >= _MIN_WINOGRAD_CHANNELS
            wanted = "winograd4" if is_wide else None
        if options.only_winograd:
            families.sort(key=lambda family: family == "native")
        lean = options.lean and (own.geometry is None or own.weight.numel() > _SMALL_WEIGHTS)
        if is_2d and dtype is not torch.float32 and options.is_native:
            own, dtype = _operation(node, torch.float32, scaled=False), torch.float32
        return select(own, families, wanted, lean), dtype, precision

    def _can_quantize(self, own: Operation, wide: Operation) -> bool:
        if own.geometry and own.in_channels < _MIN_QUANTIZED_CHANNELS:
            return False
        kind = (CONV_KERNELS if own.geometry else LINEAR_KERNELS)["int8"]
        # No integer stands for a NaN or an infinity.
        return kind.supports(wide) and bool(own.weight.sum(dtype=torch.float32).isfinite())

    def _build(self, node: Node, kind: type[Kernel], dtype: torch.dtype) -> Kernel:
        _, weight, scale, bias, _ = node.args
        channels_last = self.options.layout == "channels_last"
        if kind is DenseLinear:
            return DenseLinear(Operation(weight.target.tensor))

        siblings = node.kwargs.get("siblings", ()) if issubclass(kind, QuantizedKernel) else ()

        def build() -> Kernel:
            operation = replace(
                _operation(node, dtype), siblings=[each.tensor for each in siblings]
            )
            if kind is TorchKernel:
                layout = _layout(
                    operation.weight.dim(), channels_last and not _meets_a_fault(operation)
                )
                weight = torch.empty_permuted(operation.weight.shape, layout, dtype=dtype)
                operation = replace(operation, weight=weight.copy_(operation.weight))
            kernel = kind(operation)
            if isinstance(kernel, NativeKernel | DenseLinear):
                kernel.packed = self.copies.arena.keep(kernel.packed)
            return kernel

        parts = [each.target for each in (weight, scale, bias) if each]
        what = kind, node.target, channels_last, bias is None, len(siblings)
        return self.copies.make(what, [*parts, *siblings], build)

    def _in_torch(
        self, node: Node, layer: Layer, x: Node, residual: Node | None, dtype: torch.dtype
    ) -> Node:
        graph, kernel = self.graph, layer.kernel
        given, meta = node.kwargs["input"]._replace(dtype=dtype), node.meta._replace(dtype=dtype)
        if node.target and given.rank == 3:
            given, meta = _as_2d(given), _as_2d(meta)
        is_safe = node.target and not _meets_a_fault(_operation(node, dtype, scaled=False))
        wants_it = self.options.layout == "channels_last" or kernel.name == "onednn"
        order = _layout(given.rank, bool(is_safe and wants_it))
        call: Callable[..., Node] = functools.partial(
            graph.add, "torch", name=kernel.name, meta=meta
        )
        if isinstance(kernel, BlockedConv) and x.name == "to_dense" and x.op == "torch":
            x = x.args[0]
        else:
            x = arranged(graph, x, given._replace(order=order))
        result = call(x, target=kernel.run)
        if isinstance(kernel, BlockedConv):
            result.meta = meta._replace(order=None)
            result = call(result, target=Tensor.to_dense, name="to_dense")
        if residual is not None:
            return graph.add("add", result, residual, meta=meta, activation=node.activation)
        return (
            graph.add("copy", result, meta=meta, activation=node.activation)
            if node.activation
            else result
        )


def _layout(rank: int, channels_last: bool) -> tuple[int, ...]:
    return (0, *range(2, rank), 1) if channels_last and rank > 2 else tuple(range(rank))


def _as_2d(meta: Meta) -> Meta:
    return Meta(meta.dtype, (*meta.shape[:2], 1, meta.shape[2]), (0, 1, 2, 3))


def choose_kernels(graph: Graph, options: Options, copies: Copies) -> list[Layer]:
    chooser = _Chooser(graph, options, copies)
    graph.rewrite(chooser)
    return chooser.layers
