"""Makes writes in place safe to rewrite around.

A write that nothing else could see becomes an ordinary operator with a new result. Where another
view of the memory is read later, all the nodes on that memory are pinned: they run in torch as
traced, on a tensor of their own, and other nodes read copies.
"""

from collections import defaultdict
from typing import Any

from torch import Tensor

from torchmedic.graph.ir import KEEP, Graph, Node, nodes_in, substitute


def isolate_writes(graph: Graph) -> None:
    position = {node: index for index, node in enumerate(graph.nodes)}
    last_read = dict(position)
    for node in graph.nodes:
        if node.op != "size":
            last_read |= dict.fromkeys(node.inputs, position[node])
    last_read |= dict.fromkeys(nodes_in(graph.outputs), len(position))
    sharing: dict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        sharing[node.root].append(node)

    for group in sharing.values():
        writes = [node for node in group if node.writes]
        is_seen = any(
            position[other] < position[write] < last_read[other]
            for write in writes
            for other in group
        )
        if is_seen or any(not write.is_tensor for write in writes):
            _pin(group)
        else:
            for write in writes:
                write.base = None
    if any(node.pinned for node in graph.nodes):
        _separate_pinned(graph)
    graph.remove_unused()


def _pin(group: list[Node]) -> None:
    for node in group:
        node.pinned = True
        if node.op == "result" and node.base:
            node.args[0].pinned = True


def _separate_pinned(graph: Graph) -> None:
    def copy_of(node: Node) -> Node:
        fields = {"meta": node.meta, "pinned": True, "grad_enabled": True}
        return graph.add("torch", node, target=Tensor.clone, name="clone", **fields)

    def separate(node: Node) -> Any:
        is_root = node.pinned and node.is_tensor and node.base is None
        if node.op not in ("size", "result") and (is_root or not node.pinned):
            node.args, node.kwargs = substitute(
                (node.args, node.kwargs), lambda n: copy_of(n) if n.pinned and n.is_tensor else n
            )
        if not is_root:
            return KEEP
        node.pinned = False
        graph.nodes.append(node)
        return copy_of(node)

    graph.rewrite(separate)
