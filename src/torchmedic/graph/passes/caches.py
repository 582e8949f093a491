"""Builds a key/value cache that grows by one token straight in the tensor that is returned.

The cache is then copied once a step, in its own type. It grows in place only within our own loop
(runtime/generation/replay.py): a program would see that in its strides, and in what it shares with
the step before.
"""

from typing import Any

from torchmedic.graph.ir import KEEP, Graph, Node


def _adds_one_token(node: Node, returned: Node) -> bool:
    if node.op != "cat" or len(node.args) != 4:
        return False
    _, dim, old, _ = node.args
    before, after = old.meta, returned.meta
    if old.op != "input" or before.dtype != after.dtype or before.rank != after.rank:
        return False
    is_contiguous: bool = after.order == tuple(range(after.rank))
    return is_contiguous and bool(after.shape[dim] == before.shape[dim] + 1)


def grow_caches(graph: Graph) -> None:
    outputs = {
        node.args[0]: node
        for node in graph.nodes
        if node.op == "materialise" and _adds_one_token(node.args[0], node)
    }
    grown = {
        output: Node("longer", (cat.args[2], cat.args[1]), meta=output.meta, place=output.place)
        for cat, output in outputs.items()
    }

    def grow(node: Node) -> Any:
        if node in outputs:
            return graph.add("append", grown[outputs[node]], *node.args[1:])
        return grown.get(node, KEEP)

    if outputs:
        graph.rewrite(grow)
        # All are allocated before the executor starts, so that it need not stop for any.
        inputs = [node for node in graph.nodes if node.op == "input"]
        others = [node for node in graph.nodes if node.op != "input"]
        graph.nodes = [*inputs, *grown.values(), *others]
