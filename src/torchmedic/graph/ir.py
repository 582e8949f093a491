"""The graph: a list of nodes in the order in which they run.

A trace has these kinds of node:

- `input`: a tensor or a number among the call's arguments.
- `weight`: any other tensor that was there before the call.
- `torch`: a call of a torch function. If it gives several results, each is a `result` node.
- `size`, `number_*` and `check_*`: arithmetic on sizes, and the branches that the Python took.

Lowering adds `constant`, `product` and `materialise`, and the executor's operators.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmedic.calls.layout import is_ordinary, memory_order
from torchmedic.kernels.operation import Activation


class NoGraph(BaseException):
    """Why a call cannot be a graph. It passes through the model's own `except Exception`."""

    def __init__(self, reason: str, line: str = "", may_pass: bool = False) -> None:
        super().__init__(reason)
        self.reason, self.line = reason, line
        # Whether the next call may differ, as after something was initialised once.
        self.may_pass = may_pass


class Meta(NamedTuple):
    """A tensor as it was in the traced call. Its type and rank hold for every call."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    # The dimensions from the outermost in memory. None for a tensor that is not ordinary.
    order: tuple[int, ...] | None

    @classmethod
    def of(cls, tensor: Tensor) -> "Meta":
        order = memory_order(tensor) if is_ordinary(tensor) else None
        return cls(tensor.dtype, tuple(tensor.shape), order)

    @property
    def rank(self) -> int:
        return len(self.shape)


class Place(NamedTuple):
    """The module that made a node, by its name in the model, and the user's line."""

    module: str = ""
    line: str = ""
    # Whether one of torch's parametrizations, weight norms or pruning masks made it.
    computes_weight: bool = False


@dataclass(eq=False, repr=False, slots=True)
class Node:
    op: str
    # Nodes may lie within tuples, lists and slices.
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    # A `torch` node's function, a weight's tensor, an input's position.
    target: Any = None
    # A `torch` node's function, in one spelling for each operator.
    name: str = ""
    # A `Meta` for a tensor, and the traced value for a number.
    meta: Any = None
    place: Place = field(default_factory=Place)
    # Applied to the result of a product or of an elementwise function.
    activation: Activation | None = None
    # The node whose memory the result shares, and whether it may instead have been copied.
    base: "Node | None" = None
    is_view: bool = False
    # Whether it writes to its first argument.
    writes: bool = False
    # Whether it must run in torch as traced, since the Python wrote to its memory or returned it.
    pinned: bool = False
    grad_enabled: bool = False

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.meta, Meta)

    @property
    def inputs(self) -> list["Node"]:
        return list(nodes_in((*self.args, *self.kwargs.values())))

    @property
    def root(self) -> "Node":
        return self.base.root if self.base else self

    def __repr__(self) -> str:
        return f"<{self.name or self.op} in {self.place.module or 'the model'}>"


def nodes_in(values: Any) -> Iterator[Node]:
    for value in values:
        if type(value) is Node:
            yield value
        elif type(value) in (tuple, list):
            yield from nodes_in(value)
        elif type(value) is slice:
            yield from nodes_in((value.start, value.stop, value.step))


def substitute(value: Any, change: Callable[[Node], Any]) -> Any:
    kind = type(value)
    if kind is Node:
        return change(value)
    if kind is tuple or kind is list:
        return kind([substitute(item, change) for item in value])
    if kind is dict:
        return {key: substitute(item, change) for key, item in value.items()}
    if kind is slice:
        return slice(*substitute((value.start, value.stop, value.step), change))
    return value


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


# What a rewrite returns for a node that it leaves as it is.
KEEP: Any = object()


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.outputs: list[Any] = []
        # During a rewrite: how often each node is read, and the node that is being replaced.
        self.uses: Counter[Node] = Counter()
        self.current = Node("input")

    def add(self, op: str, /, *args: Any, **fields: Any) -> Node:
        """A new node, by default with the place and the result of the one that it replaces."""
        node = Node(op, args, **({"place": self.current.place, "meta": self.current.meta} | fields))
        self.nodes.append(node)
        self.uses[node] = 1
        return node

    def count_uses(self) -> None:
        self.uses = Counter(source for node in self.nodes for source in node.inputs)
        self.uses.update(nodes_in(self.outputs))

    def rewrite(
        self, rule: Callable[[Node], Any], before: Callable[[Node], None] | None = None
    ) -> int:
        """Hand `rule` each node, with its inputs rewritten. Returns how many it replaced.

        The rule may `add` nodes. It returns what stands for the node from then on, or KEEP.
        `before` sees each node while that still has its old inputs.
        """
        self.count_uses()
        replaced: dict[Node, Any] = {}

        def renamed(node: Node) -> Any:
            return replaced.get(node, node)

        nodes, self.nodes = self.nodes, []
        for node in nodes:
            self.current = node
            if before:
                before(node)
            if replaced:
                node.args, node.kwargs = substitute((node.args, node.kwargs), renamed)
            new = rule(node)
            if new is KEEP:
                self.nodes.append(node)
                continue
            replaced[node] = new
            if type(new) is Node:
                self.uses[new] += self.uses[node] - 1
        self.outputs = substitute(self.outputs, renamed)
        if replaced:
            self.remove_unused()
        return len(replaced)

    def remove_unused(self) -> None:
        used, kept = set(nodes_in(self.outputs)), []
        for node in reversed(self.nodes):
            if node in used or _has_effect(node):
                used.update(node.inputs)
                kept.append(node)
        self.nodes = kept[::-1]

    def copy(self) -> "Graph":
        graph, copies = Graph(), dict[Node, Node]()
        for node in self.nodes:
            new = copies[node] = copy.copy(node)
            new.args, new.kwargs = substitute((node.args, node.kwargs), copies.__getitem__)
            new.base = copies.get(node.base) if node.base else None
            graph.nodes.append(new)
        graph.outputs = substitute(self.outputs, copies.__getitem__)
        return graph


# Even if nothing reads their results, these raise on a bad value.
_MAY_RAISE = {"embedding", "index", "index_select", "gather", "one_hot", "_assert", "_assert_async"}


def _has_effect(node: Node) -> bool:
    if node.op.startswith("check_") or (node.writes and node.pinned):
        return True
    # The Python was told how many results there are, and their ranks. These follow the sizes.
    if node.op == "torch" and (type(node.meta) is list or node.name == "squeeze"):
        return True
    return node.op in ("index", "append") or node.name in _MAY_RAISE
