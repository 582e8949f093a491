"""Gives each output a tensor of its own, laid out as the Python's was.

An output that was a view is made a view again, in torch, so that it has the same strides and shares
its memory with the same tensors.
"""

from dataclasses import replace
from typing import Any

from torchmedic.graph.ir import Graph, Node, substitute


def materialise_outputs(graph: Graph) -> None:
    made: dict[Node, Node] = {}
    views: list[Node] = []

    def real(node: Node) -> Node:
        if not node.is_tensor or node.pinned or node.op == "input":
            return node
        if node not in made:
            if node.op == "weight":
                made[node] = graph.add("weight", target=node.target, meta=node.meta, pinned=True)
            elif node.is_view or node.root.op == "input":
                made[node] = view_again(node, node.base)
            else:
                made[node] = graph.add("materialise", node, meta=node.meta, place=node.place)
        return made[node]

    def view_again(node: Node, base: Any) -> Node:
        if node.op == "result":
            parent = node.args[0]
            if parent not in made:
                made[parent] = view_again(parent, base)
            args, kwargs = (made[parent],), {}
        else:
            arguments = node.args, node.kwargs
            args, kwargs = substitute(arguments, lambda each: real(each) if each is base else each)
        views.append(replace(node, args=args, kwargs=kwargs, pinned=True))
        return views[-1]

    graph.outputs = substitute(graph.outputs, real)
    graph.nodes += views
    graph.remove_unused()
