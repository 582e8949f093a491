"""Takes into a product the scale, the shift, the residual and the activation that follow it.

An activation also joins any other function of single elements.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchmedic.graph.constants import derive, is_constant
from torchmedic.graph.ir import KEEP, Graph, Node
from torchmedic.graph.weights import Copies
from torchmedic.kernels.native.executor import FLOATS, FUNCTIONS


def _affine(
    scale: Tensor | None, bias: Tensor | None, factor: Any, shift: Any, outputs: int
) -> list[Tensor]:
    """A product's scale and bias after `* factor + shift`."""
    ones = torch.ones(outputs, dtype=torch.float64)
    factor, shift = (torch.as_tensor(each).double().flatten() for each in (factor, shift))
    scale = (ones if scale is None else scale) * factor
    bias = (0 * ones if bias is None else bias) * factor + shift
    return [scale.float(), bias.float()]


def _is_per_output(term: Any, product: Node) -> bool:
    """Whether `term` has one finite number, or one for each of the product's output channels."""
    if not is_constant(term):
        return type(term) in (int, float) and abs(term) < torch.inf
    shape, rank = term.meta.shape, product.meta.rank
    channel = rank - 1 if product.target is None else 1
    sizes = dict(enumerate(shape, rank - len(shape)))
    fits = len(shape) <= rank and sizes.pop(channel, 1) in (1, product.meta.shape[channel])
    return fits and set(sizes.values()) <= {1} and bool(term.target.tensor.isfinite().all())


def fuse(graph: Graph, copies: Copies) -> int:
    def extended(source: Node, **changes: Any) -> Node:
        """`source` with these changes, in the place of the current node."""
        graph.nodes.append(replace(source, **changes))
        graph.uses[graph.nodes[-1]] = 1
        return graph.nodes[-1]

    def is_open(value: Any) -> bool:
        is_private = type(value) is Node and graph.uses[value] == 1
        return (
            is_private and not value.activation and value.is_tensor and value.meta.dtype in FLOATS
        )

    def into_product(product: Node, op: str, others: list[Any]) -> Any:
        x, weight, scale, bias, residual = product.args
        if residual is not None:
            return KEEP
        if all(_is_per_output(each, product) for each in others):
            # A linear layer reads its weight in place, so it takes no scale.
            if product.target is None and op != "add":
                return KEEP
            factor, shift = {"add": (1, *others), "mul": (*others, 0)}.get(op, others)
            outputs = product.meta.shape[-1 if product.target is None else 1]
            scale, bias = derive(graph, copies, _affine, scale, bias, factor, shift, outputs)
            return extended(
                product, args=(x, weight, scale if product.target else None, bias, None)
            )
        other = others[0]
        is_residual = op == "add" and type(other) is Node and other.is_tensor
        if (
            is_residual
            and other.meta.shape == product.meta.shape
            and "transposed" not in product.kwargs
        ):
            return extended(product, args=(x, weight, scale, bias, other))
        return KEEP

    def join(node: Node) -> Any:
        if node.op == "copy" and node.activation and is_open(source := node.args[0]):
            takes_one = source.op in (*FUNCTIONS, "product") and "transposed" not in source.kwargs
            return extended(source, activation=node.activation) if takes_one else KEEP
        if node.op in ("add", "mul", "multiply_add") and not node.activation:
            # Of two products, the later one takes the other as its residual.
            places = range(1 if node.op == "multiply_add" else 2)
            products = [n for n in places if is_open(node.args[n]) and node.args[n].op == "product"]
            for place in sorted(products, key=lambda n: node.args[n] is not graph.nodes[-1]):
                others = [arg for n, arg in enumerate(node.args) if n != place]
                if (new := into_product(node.args[place], node.op, others)) is not KEEP:
                    return new
        return KEEP

    return graph.rewrite(join)
