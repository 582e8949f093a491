"""Applies the rules, and hands what stays in torch its tensors as the Python had them."""

from typing import Any

from torchmedic.graph.decompose import arithmetic, layers, views  # noqa: F401 - they add rules.
from torchmedic.graph.decompose.builder import RULES, Builder, Decline
from torchmedic.graph.ir import KEEP, Graph, Meta, Node, substitute
from torchmedic.graph.options import Options
from torchmedic.graph.weights import Copies
from torchmedic.kernels.native.executor import FLOATS, MAX_RANK, TYPES

# Their results do not depend on the layout, and their channels-last kernels have no known fault.
_ANY_LAYOUT = {
    *("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d"),
    *("upsample_nearest2d", "upsample_bilinear2d"),
}
_CHANNELS_LAST = (0, 2, 3, 1)


def fits_the_executor(meta: Any) -> bool:
    if isinstance(meta, list):
        return all(map(fits_the_executor, meta))
    if not isinstance(meta, Meta):
        return True
    is_computed = meta.dtype in FLOATS or not meta.dtype.is_floating_point
    return meta.dtype in TYPES and is_computed and meta.order is not None and meta.rank <= MAX_RANK


def arranged(graph: Graph, node: Node, meta: Meta) -> Node:
    """`node` in the type and the layout of `meta`."""
    return graph.add("arrange", node, meta.dtype, *(meta.order or ()), meta=meta)


def decompose(graph: Graph, options: Options, copies: Copies) -> None:
    builder = Builder(graph, options, copies)
    # The inputs of the current node as they were traced.
    traced: list[Node] = []
    # Nodes that torch has computed in another layout than the traced one.
    moved: set[Node] = set()

    def note_inputs(node: Node) -> None:
        traced[:] = node.inputs

    def replace(node: Node) -> Any:
        if node.op == "result" and isinstance(node.args[0], list):
            return node.args[0][node.target]
        if node.op != "torch":
            return KEEP
        if (new := _by_rule(builder, node)) is not KEEP:
            return new
        originals = iter(traced)

        def as_traced(value: Any) -> Any:
            original = next(originals)
            if not original.is_tensor or (value is original and value not in moved):
                return value
            meta = original.meta
            if (
                node.name in _ANY_LAYOUT
                and node.is_tensor
                and meta.rank == 4
                and options.layout != "contiguous"
            ):
                meta = meta._replace(order=_CHANNELS_LAST)
                moved.add(node)
            return arranged(graph, value, meta)

        node.args, node.kwargs = substitute((node.args, node.kwargs), as_traced)
        return KEEP

    graph.rewrite(replace, note_inputs)


def _by_rule(builder: Builder, node: Node) -> Any:
    rule = RULES.get(builder.name if node.writes else node.name)
    if not rule or node.pinned or not builder.options.hint(node.place.module, "rewrite", True):
        return KEEP
    if not all(fits_the_executor(each.meta) for each in (node, *node.inputs)):
        return KEEP
    try:
        return rule(builder, *node.args, **node.kwargs)
    except (Decline, TypeError):
        return KEEP
