"""Runs the linear layers that share an input as one job, as for queries, keys and values.

Only neighbours are joined, since all their results are then in memory at once.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torchmedic.graph.ir import KEEP, Graph, Node
from torchmedic.kernels.native.quantized import QuantizedKernel

# As in csrc/joined.c.
_MAX_JOINED = 4


def _groups(products: list[Node], kind_of: Callable[[Node], Hashable]) -> Iterator[list[Node]]:
    """Of neighbours with one input, no residual, and one kind other than None."""
    for (_, kind), same in itertools.groupby(products, lambda node: (node.args[0], kind_of(node))):
        run = list(same)
        for start in range(0, len(run) - 1 if kind else 0, _MAX_JOINED):
            yield run[start : start + _MAX_JOINED]


def note_siblings(graph: Graph) -> None:
    """Quantised siblings round their input alike, whether or not they are joined in the end."""
    products = [node for node in graph.nodes if node.op == "product"]
    for group in _groups(products, lambda node: node.target is None and node.args[4] is None):
        weights = tuple(node.args[1].target for node in group)
        for node in group:
            node.kwargs = node.kwargs | {"siblings": weights}


def _kind_of(node: Node) -> Hashable:
    kernel = node.kwargs["layers"][0].kernel
    if node.op == "matmul":
        return node.args[3] is None and node.args[1].target.tensor.stride(0) == 1
    if node.op == "packed_linear" and isinstance(kernel, QuantizedKernel) and node.args[1] is None:
        return kernel.name, tuple(kernel.balance.tolist())
    return None


def join_products(graph: Graph) -> None:
    products = [node for node in graph.nodes if node.op in ("matmul", "packed_linear", "conv")]
    groups = _groups([node for node in products if "layers" in node.kwargs], _kind_of)
    group_of = {node: group for group in groups for node in group}
    jobs: dict[Node, Node] = {}
    # A layer's weight may stand after the first layer of its group.
    graph.nodes.sort(key=lambda node: node.op != "constant")

    def join(node: Node) -> Any:
        if node not in group_of:
            return KEEP
        group = group_of[node]
        if node is group[0]:
            is_packed = node.op == "packed_linear"
            weights = [] if is_packed else [each.args[1:3] for each in group]
            jobs[node] = graph.add(
                "joined_packed" if is_packed else "joined_matmul",
                node.args[0],
                *itertools.chain(*weights),
                target=[each.activation for each in group],
                kwargs={"layers": [each.kwargs["layers"][0] for each in group]},
            )
        columns = [each.meta.shape[-1] for each in group[: group.index(node) + 1]]
        return graph.add("joined_part", jobs[group[0]], *columns)

    graph.rewrite(join)
