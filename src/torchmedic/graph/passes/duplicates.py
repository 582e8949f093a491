"""Computes once what the Python computed several times, such as the same mask in each layer."""

from typing import Any

from torchmedic.graph.ir import KEEP, Graph, Node, hashable


def merge_duplicates(graph: Graph) -> None:
    known: dict[Any, Node] = {}

    def merge(node: Node) -> Any:
        if node.pinned or node.op == "materialise" or any(each.pinned for each in node.inputs):
            return KEEP
        target = id(node.target) if node.op == "weight" else hashable(node.target)
        dtype = node.meta.dtype if node.is_tensor else None
        key = node.op, target, dtype, node.activation, hashable((node.args, node.kwargs))
        first = known.setdefault(key, node)
        return KEEP if first is node else first

    graph.rewrite(merge)
