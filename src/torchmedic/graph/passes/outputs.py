"""Gives each output a tensor of its own, laid out as the Python's was.

An output that was a view is made a view again, in torch, so that it has the same strides and shares
its memory with the same tensors.
"""

from dataclasses import replace
from typing import Any

from torchmedic.graph.ir import Graph, Node, substitute


class _Outputs:
    """Not two closures, whose cycle would keep the graph and its weights until a collection."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.made: dict[Node, Node] = {}
        self.views: list[Node] = []

    def real(self, node: Node) -> Node:
        graph, made = self.graph, self.made
        if not node.is_tensor or node.pinned or node.op == "input":
            return node
        if node not in made:
            if node.op == "weight":
                made[node] = graph.add("weight", target=node.target, meta=node.meta, pinned=True)
            elif node.is_view or node.root.op == "input":
                made[node] = self._view_again(node, node.base)
            else:
                made[node] = graph.add("materialise", node, meta=node.meta, place=node.place)
        return made[node]

    def _view_again(self, node: Node, base: Any) -> Node:
        if node.op == "result":
            parent = node.args[0]
            if parent not in self.made:
                self.made[parent] = self._view_again(parent, base)
            args, kwargs = (self.made[parent],), {}
        else:
            arguments = node.args, node.kwargs
            args, kwargs = substitute(arguments, lambda n: self.real(n) if n is base else n)
        self.views.append(replace(node, args=args, kwargs=kwargs, pinned=True))
        return self.views[-1]


def materialise_outputs(graph: Graph) -> None:
    outputs = _Outputs(graph)
    graph.outputs = substitute(graph.outputs, outputs.real)
    graph.nodes += outputs.views
    graph.remove_unused()
