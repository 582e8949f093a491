"""Skips the tokens that cannot reach an output: padding, and all that a classifier does not read.

Going backwards, each tensor learns which of its tokens are needed. Going forwards, the products and
the functions between them run on just those rows. Everything else gets zeros in the other rows.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from torchmedic.graph.ir import KEEP, Graph, Meta, Node, nodes_in

# These give finite numbers for zeros. A NaN would pass through attention even at a weight of zero.
_ELEMENTWISE = ("copy", "add", "sub", "mul", "multiply_add")
# The dimension of the tokens in (batch, tokens, channels), and in (batch, heads, tokens, channels).
_TOKENS, _TOKENS_OF_HEADS = 1, 2


class _Need(NamedTuple):
    """The tokens along `dim` that one of the masks lets attention see, and those in a slice."""

    dim: int
    masks: tuple[Node, ...] = ()
    span: tuple[int | None, int | None] | None = None


def _union(one: _Need | None, other: _Need | None) -> _Need | None:
    """None stands for all tokens."""
    if not one or not other or one.dim != other.dim or len({one.span, other.span} - {None}) > 1:
        return None
    masks = sorted({*one.masks, *other.masks}, key=id)
    return _Need(one.dim, tuple(masks), one.span or other.span)


def _is_linear(node: Node) -> bool:
    return node.op == "product" and node.target is None


def _is_by_row(node: Node) -> bool:
    if node.op == "norm":
        return type(node.args[3]) is float and node.args[3] > 0
    return _is_linear(node) or node.op in _ELEMENTWISE


def _picked(node: Node) -> _Need | None:
    """What a constant index or slice of the tokens needs."""
    if node.op not in ("select", "slice") or node.args[1] != _TOKENS or len(node.inputs) > 1:
        return None
    start, stop = node.args[2:4] if node.op == "slice" else (node.args[2], node.args[2] + 1 or None)
    return _Need(_TOKENS, span=(start, stop))


def _needs_of_arguments(node: Node, need: _Need | None) -> dict[int, _Need | None]:
    """By position. An argument that is left out is needed whole."""
    if node.op == "attention":
        mask = node.args[3]
        if mask is not None and mask.op == "where" and mask.args[1:] == (0.0, -math.inf):
            mask = mask.args[0]
        keys = None if mask is None else _Need(_TOKENS_OF_HEADS, (mask,))
        return {0: need if need and need.dim == _TOKENS_OF_HEADS else None, 1: keys, 2: keys}
    if picked := _picked(node):
        return {0: picked}
    if need is None:
        return {}
    rank = node.meta.rank
    if _is_by_row(node) and need.dim < rank - 1:
        return {n: need for n, arg in enumerate(node.args) if _rank(arg) == rank}
    if node.op == "rotate" and need.dim < rank - 1:
        return {0: need}
    if node.op == "permute" and node.args[1] == 0 and len(node.args) == rank + 1:
        return {0: need._replace(dim=node.args[1 + need.dim])} if -1 not in node.args else {}
    if node.op == "reshape" and node.name in ("view", "reshape"):
        kept = slice(need.dim + 1)
        return {0: need} if node.args[0].meta.shape[kept] == node.meta.shape[kept] else {}
    if node.op in ("select", "slice") and node.args[1] > need.dim:
        return {0: need}
    if node.op == "cat" and node.args[1] > need.dim:
        return dict.fromkeys(range(len(node.args)), need)
    return {}


def _rank(value: Any) -> int:
    return value.meta.rank if type(value) is Node and value.is_tensor else 0


def _find_needs(graph: Graph) -> dict[Node, _Need | None]:
    needs: dict[Node, _Need | None] = dict.fromkeys(nodes_in(graph.outputs))
    for node in reversed(graph.nodes):
        if node.op == "size":
            continue
        passed = _needs_of_arguments(node, needs.get(node))
        for position, argument in enumerate((*node.args, *node.kwargs.values())):
            for source in nodes_in([argument]):
                need = passed.get(position)
                needs[source] = _union(needs.get(source, need), need)
    return needs


class _Skipper:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.needs = graph, _find_needs(graph)
        self.seen: set[Node] = set()
        self.live: dict[Any, Node] = {}
        self.taken: dict[tuple[Node, Node], Node] = {}

    def __call__(self, node: Node) -> Any:
        self.seen.add(node)
        if node.op == "size" and node.args[0].op == "spread_rows":
            rows, live = node.args[0].args
            node.args = (live if node.args[1] <= _TOKENS else rows), node.args[1]
        need = self.needs.get(node)
        if need is None:
            return KEEP
        if node.op == "reshape" and _needs_of_arguments(node, need):
            self.graph.nodes.append(node)
            self.graph.add("check_rows", node, node.args[0], need.dim, meta=None)
            return node
        if node.meta.shape[need.dim : need.dim + 1] <= (1,) or not self.seen >= set(need.masks):
            return KEEP
        if node.op == "attention" and need.dim == _TOKENS_OF_HEADS:
            node.args = *node.args, self._live_rows(node, need)
        elif _is_by_row(node) and need.dim == _TOKENS and node.meta.rank == 3:
            return self._on_live_rows(node, need)
        return KEEP

    def _live_rows(self, node: Node, need: _Need) -> Node:
        """A boolean tensor of (batch, tokens), sized after the node's first argument."""
        shape = node.meta.shape[0], node.meta.shape[need.dim]
        key = need.masks, need.span, shape
        if key not in self.live:
            span, meta = need.span or (0, 0), Meta(torch.bool, shape, (0, 1))
            arguments = node.args[0], need.dim, *span, *need.masks
            self.live[key] = self.graph.add("live_rows", *arguments, meta=meta)
        return self.live[key]

    def _on_live_rows(self, node: Node, need: _Need) -> Any:
        shape = node.meta.shape[:2]
        # Keys and values take the rows of their input, although these may be a few too many.
        usable = [
            live
            for (masks, span, each), live in self.live.items()
            if masks == need.masks and need.span in (span, None) and each == shape
        ]
        given = [
            each.args[1]
            for each in node.inputs
            if each.op == "spread_rows" and each.args[1] in usable
        ]
        if not given and not _is_linear(node):
            return KEEP
        live = given[0] if given else self._live_rows(node, need)

        def rows(position: int, value: Any) -> Any:
            if _rank(value) <= 1 or (_is_linear(node) and position == 1):
                return value
            if value.op == "spread_rows" and value.args[1] is live:
                return value.args[0]
            if (value, live) not in self.taken:
                self.taken[value, live] = self.graph.add("take_rows", value, live, meta=value.meta)
            return self.taken[value, live]

        arguments = tuple(rows(*each) for each in enumerate(node.args))
        self.graph.nodes.append(replace(node, args=arguments))
        return self.graph.add("spread_rows", self.graph.nodes[-1], live)


def skip_dead_rows(graph: Graph) -> None:
    graph.rewrite(_Skipper(graph))
