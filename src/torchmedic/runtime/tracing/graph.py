"""A traced forward pass, and the Python function that runs it."""

import operator
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from torchmedic.runtime.guards import Guards

ADDS = (operator.add, operator.iadd, torch.add)


def require_rank(x: Tensor, rank: int) -> Tensor:
    """A model's `torch._assert(x.ndim == rank)`, as a step that a fused group can take in."""
    if x.dim() != rank:
        raise AssertionError(f"expected {rank}D input (got {x.dim()}D input)")
    return x


@dataclass
class Trace:
    """`graph` does what the Python did, for as long as `guards` hold.

    The graph names modules and tensors by their paths from the model's root, and `objects` has
    them by those names.
    """

    graph: fx.Graph = field(default_factory=fx.Graph)
    objects: dict[str, Any] = field(default_factory=dict)
    guards: Guards = field(default_factory=Guards)
    # The modules whose calls are part of the graph.
    modules: set[nn.Module] = field(default_factory=set)
    # Whether the graph is right only for inputs without NaN and infinity.
    needs_finite_inputs: bool = False
    # Whether its result would change with the channels-last layout.
    leaks_layout: bool = False
    # Modules that the recipe exempts. The graph calls them, and passes leave those calls alone.
    exempt: set[str] = field(default_factory=set)

    def target(self, node: fx.Node) -> Any:
        """The module, function or method name that `node` calls, if a pass may rewrite it."""
        if node.op == "call_module":
            return None if node.target in self.exempt else self.objects[str(node.target)]
        return node.target if node.op in ("call_function", "call_method") else None

    def is_touched(self, tensors: Iterable[Tensor], users: Collection[fx.Node]) -> bool:
        """Whether a node that is not among `users` takes one of these, and so might write to it."""
        ids = set(map(id, tensors))
        reads = [
            n for n in self.graph.find_nodes(op="get_attr") if id(self.objects[n.target]) in ids
        ]
        return any(user not in users for read in reads for user in read.users)

    def replace(self, nodes: list[fx.Node], module: nn.Module, inputs: list[fx.Node]) -> None:
        """Call `module` on `inputs` in place of `nodes`, of which only the last is used outside."""
        name = f"{type(module).__name__}{len(self.objects)}"
        self.objects[name] = module
        with self.graph.inserting_after(nodes[-1]):
            call = self.graph.call_module(name, tuple(inputs))
        nodes[-1].replace_all_uses_with(call)
        for node in reversed(nodes):
            self.graph.erase_node(node)
        self.drop_unused_reads()

    def drop_unused_reads(self) -> None:
        """Remove reads of tensors and sizes, and comparisons, whose results nothing uses."""
        for node in reversed(self.graph.nodes):
            node.meta.clear()
            reads = node.op == "get_attr" or node.target in (getattr, operator.eq)
            if reads and not node.users:
                self.graph.erase_node(node)

    def compile(self, graph: fx.Graph | None = None) -> Callable[..., Any]:
        return _Writer(self.objects).function(graph or self.graph)


def follower(node: fx.Node) -> fx.Node | None:
    """The next operator, if it is the only user of `node`."""
    after = node.next
    while after.op == "get_attr":
        after = after.next
    return after if list(node.users) == [after] else None


def function_name(node: fx.Node) -> str:
    """The name of the function or the method that `node` calls; empty for any other node."""
    if node.op == "call_method":
        return str(node.target)
    return getattr(node.target, "__name__", "") if node.op == "call_function" else ""


def writes_in_place(node: fx.Node, target: Any) -> bool:
    """Whether `node`, which calls `target`, may overwrite one of its arguments."""
    name = function_name(node)
    augmented = name.startswith("i") and hasattr(operator, name)
    # An `inplace` argument may also come by position, as True.
    flagged = getattr(target, "inplace", False) or any(value is True for value in node.args)
    flagged = flagged or node.kwargs.get("inplace", False) or "out" in node.kwargs
    return augmented or name.endswith("_") or name == "setitem" or bool(flagged)


def subgraph(nodes: Collection[fx.Node], inputs: Collection[fx.Node]) -> fx.Graph:
    """`nodes` as a graph that takes `inputs` and returns the last node's value."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"x{i}") for i, node in enumerate(inputs)}
    for node in nodes:
        for source in node.all_input_nodes:
            if source.op == "get_attr" and source not in copies:
                copies[source] = graph.node_copy(source)
        copies[node] = last = graph.node_copy(node, copies.__getitem__)
    graph.output(last)
    return graph


class _Writer:
    """Writes a graph as Python.

    fx's own code looks each module up through `nn.Module.__getattr__`, and turns `a += b` into a
    statement that is wrong where `a` is a number with other uses. Here modules are called by
    their `forward`, since the guards have shown that they have no hooks.
    """

    def __init__(self, objects: dict[str, Any]) -> None:
        self._objects = objects
        self._globals: dict[str, Any] = {}

    def function(self, graph: fx.Graph) -> Callable[..., Any]:
        last_use = {source: node for node in graph.nodes for source in node.all_input_nodes}
        inputs = ", ".join(map(self._text, graph.find_nodes(op="placeholder")))
        lines = [f"def fused_forward({inputs}):"]
        for node in graph.nodes:
            if node.op == "output":
                lines.append(f"    return {self._text(node.args[0])}")
            elif node.op != "placeholder":
                assignment = f"{self._text(node)} = " if node.users else ""
                lines.append(f"    {assignment}{self._expression(node)}")
                finished = [source for source in node.all_input_nodes if last_use[source] is node]
                lines += [f"    del {self._text(source)}" for source in finished]
        exec(compile("\n".join(lines), "<torchmedic graph>", "exec"), self._globals)
        function: Callable[..., Any] = self._globals.pop("fused_forward")
        return function

    def _expression(self, node: fx.Node) -> str:
        if node.op == "get_attr":
            return self._global(self._objects[str(node.target)])
        arguments = list(map(self._text, node.args))
        if node.op == "call_method":
            callee = f"{arguments.pop(0)}.{node.target}"
        elif node.op == "call_module":
            callee = f"{self._global(self._objects[str(node.target)])}.forward"
        else:
            callee = self._global(node.target)
        arguments += [f"{name}={self._text(value)}" for name, value in node.kwargs.items()]
        return f"{callee}({', '.join(arguments)})"

    def _text(self, value: Any) -> str:
        if isinstance(value, fx.Node):
            return f"v_{value.name}"
        if isinstance(value, tuple | list):
            items = "".join(f"{self._text(item)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if isinstance(value, dict):
            pairs = (f"{self._text(key)}: {self._text(item)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        if isinstance(value, slice):
            return f"slice{self._text((value.start, value.stop, value.step))}"
        return self._global(value)

    def _global(self, value: Any) -> str:
        name = f"g{len(self._globals)}"
        self._globals[name] = value
        return name
