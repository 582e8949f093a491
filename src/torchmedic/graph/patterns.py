"""The pattern matcher.

A pattern is a tuple of an operator and patterns for its arguments. An `Activation` in place of the
operator stands for that activation. A name captures whatever is there, and must capture the same
each time. Anything else must be equal.
"""

import math
from typing import Any

from torchmedic.graph.ir import Graph, Node
from torchmedic.kernels.operation import Activation

Captures = dict[str, Any]
_COMMUTATIVE = ("add", "mul")
# Models write such constants as the square root of 2 / pi with seven digits or more.
_SAME_NUMBER = 1e-7


def match(graph: Graph, pattern: tuple[Any, ...], node: Node) -> Captures | None:
    """Nothing else may read an operator within the pattern, so that replacing it saves work."""
    return _match_node(graph, pattern, node, {})


def _match(graph: Graph, pattern: Any, value: Any, found: Captures) -> Captures | None:
    if isinstance(pattern, str):
        return found | {pattern: value} if found.get(pattern, value) == value else None
    if isinstance(pattern, tuple):
        is_private = type(value) is Node and graph.uses[value] == 1
        return _match_node(graph, pattern, value, found) if is_private else None
    if isinstance(pattern, float) and isinstance(value, int | float):
        return found if math.isclose(pattern, value, rel_tol=_SAME_NUMBER) else None
    return found if pattern == value else None


def _match_node(
    graph: Graph, pattern: tuple[Any, ...], node: Node, found: Captures
) -> Captures | None:
    head, *parts = pattern
    op, activation = ("copy", head) if isinstance(head, Activation) else (head, None)
    if node.op != op or node.activation != activation or len(node.args) != len(parts):
        return None
    for args in (node.args, node.args[::-1]) if op in _COMMUTATIVE else (node.args,):
        captures: Captures | None = found
        for part, value in zip(parts, args, strict=True):
            if captures is not None:
                captures = _match(graph, part, value, captures)
        if captures is not None:
            return captures
    return None
