"""Runs a traced graph in torch: for gradients, for constants, and in a wider type for the truth."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchmedic.graph.ir import Graph, Node, nodes_in, substitute

NUMBER_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "size": Tensor.size,
    "number_floor": math.floor,
    **{
        f"number_{name}": getattr(operator, name)
        for name in ("add", "sub", "mul", "truediv", "floordiv", "mod")
    },
}
COMPARISONS = {f"check_{name}": getattr(operator, name) for name in ("eq", "lt", "le")}


def flat_results(result: Any) -> list[Any]:
    """The tensors and numbers that a torch function has returned."""
    if isinstance(result, tuple | list):
        return [leaf for item in result for leaf in flat_results(item)]
    return [result]


def evaluate(node: Node, value_of: Callable[[Node], Any]) -> Any:
    """Checks are not made: the caller knows that they hold."""
    if node.op == "weight":
        return node.target
    args, kwargs = substitute((node.args, node.kwargs), value_of)
    if node.op == "result":
        return flat_results(args[0])[node.target]
    if node.op in COMPARISONS:
        return None
    if node.op in NUMBER_FUNCTIONS:
        return NUMBER_FUNCTIONS[node.op](*args)
    if node.writes and not node.pinned:
        args = (args[0].clone(), *args[1:])
    return node.target(*args, **kwargs)


def run_nodes(nodes: Iterable[Node], values: dict[Node, Any], wanted: Sequence[Any]) -> list[Any]:
    """`values` has the inputs. Each value is dropped after its last use."""
    nodes = [node for node in nodes if node not in values]
    uses = Counter(source for node in nodes for source in node.inputs)
    uses.update(nodes_in(wanted))
    takes_gradients = torch.is_grad_enabled()
    for node in nodes:
        with torch.set_grad_enabled(takes_gradients and node.grad_enabled):
            values[node] = evaluate(node, values.__getitem__)
        for source in node.inputs:
            uses[source] -= 1
            if not uses[source]:
                del values[source]
    return list(substitute(list(wanted), values.__getitem__))


def interpret(graph: Graph, inputs: Sequence[Any]) -> list[Any]:
    given = {node: inputs[node.target] for node in graph.nodes if node.op == "input"}
    with torch.no_grad():
        return run_nodes(graph.nodes, given, graph.outputs)
