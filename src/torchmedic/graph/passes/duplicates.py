"""Computes once what the Python computed several times, such as the same mask in each layer."""

from typing import Any

from torchmedic.graph.ir import KEEP, Graph, Node


def hashable(value: Any) -> Any:
    """With the types of numbers, since 1, 1.0 and True are equal and do not mean the same."""
    if type(value) in (tuple, list):
        return type(value), *map(hashable, value)
    if type(value) is dict:
        return hashable(list(value.items()))
    if type(value) is slice:
        return slice, hashable((value.start, value.stop, value.step))
    if isinstance(value, int | float):
        return type(value), repr(value)
    return value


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
