"""Computes once what depends only on the weights."""

from typing import Any

from torch import Tensor

from torchmedic.calls.layout import shares_memory
from torchmedic.graph.interpreter import COMPARISONS, evaluate, flat_results
from torchmedic.graph.ir import KEEP, Graph, Meta, Node, hashable, substitute
from torchmedic.graph.options import Options
from torchmedic.graph.weights import Constant, Copies


def is_constant(value: Any) -> bool:
    return type(value) is Node and value.op == "constant"


def add_constant(graph: Graph, constant: Constant) -> Node:
    return graph.add("constant", target=constant, meta=Meta.of(constant.tensor))


def derive(graph: Graph, copies: Copies, function: Any, *args: Any) -> Any:
    """`function(*args)`, where those are constants or plain values."""
    return _fold(graph, copies, Node("torch", args, target=function))


def transposed(graph: Graph, copies: Copies, constant: Node) -> Any:
    source = constant.target
    if source.view is None:
        return derive(graph, copies, Tensor.t, constant)
    return add_constant(graph, Constant.viewing(source.sources[0], source.tensor.T))


def fold_constants(graph: Graph, options: Options, copies: Copies) -> None:
    def fold(node: Node) -> Any:
        if node.pinned:
            return KEEP
        if node.op == "weight" and node.meta.order is not None:
            return add_constant(graph, Constant.viewing(node.target, node.target))
        if node.op == "result" and isinstance(node.args[0], list):
            return node.args[0][node.target]
        if node.op == "size" and is_constant(node.args[0]):
            return node.args[0].meta.shape[node.args[1]]
        if node.op.startswith(("number_", "check_")) and not node.inputs:
            is_passed = (
                node.op in COMPARISONS and COMPARISONS[node.op](*node.args[:2]) == node.args[2]
            )
            return (
                evaluate(node, lambda _: None) if is_passed or node.op not in COMPARISONS else KEEP
            )
        if node.op != "torch" or not all(map(is_constant, node.inputs)):
            return KEEP
        if node.place.computes_weight and not options.folds_parametrizations:
            return KEEP
        if any(isinstance(meta, Meta) and meta.order is None for meta in _results_of(node)):
            return KEEP
        return _fold(graph, copies, node)

    graph.rewrite(fold)


def _results_of(node: Node) -> list[Any]:
    return node.meta if isinstance(node.meta, list) else [node.meta]


def _fold(graph: Graph, copies: Copies, node: Node) -> Any:
    parts: list[Constant] = [each.target for each in node.inputs]
    if len(parts) == 1 and parts[0].view and (node.is_view or isinstance(node.meta, list)):
        tensor = parts[0].tensor
        result = evaluate(node, lambda _: tensor)
        views = flat_results(result)
        if all(isinstance(view, Tensor) and shares_memory(view, tensor) for view in views):
            nodes = [add_constant(graph, Constant.viewing(parts[0].sources[0], v)) for v in views]
            return nodes if isinstance(result, tuple | list) else nodes[0]

    def compute() -> Any:
        values = {each: each.target.tensor for each in node.inputs}
        result = evaluate(node, values.__getitem__)
        borrowed = [values[each] for each in values if each.target.view]
        owned = [
            leaf.clone()
            if isinstance(leaf, Tensor) and any(shares_memory(leaf, b) for b in borrowed)
            else leaf
            for leaf in flat_results(result)
        ]
        return owned if isinstance(result, tuple | list) else owned[0]

    arguments = hashable(substitute((node.args, node.kwargs), lambda each: each.target.key))
    key = node.target, arguments
    sources = tuple({id(s): s for part in parts for s in part.sources}.values())

    def as_node(value: Any, key: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return add_constant(graph, Constant(key, sources, computed=value))

    result = copies.make(key, parts, compute)
    if isinstance(result, list):
        return [as_node(value, (key, index)) for index, value in enumerate(result)]
    return as_node(result, key)
