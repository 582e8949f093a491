"""The data flow of those parts of a model that can be traced faithfully."""

import inspect
import operator
import random
import warnings
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from torchmedic.rewrite.structure import clone

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_IN_PLACE = (operator.iadd, operator.isub, operator.imul, operator.itruediv)


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def is_builtin(module: nn.Module) -> bool:
    """A layer of torch's own, which may use its children's weights without calling them."""
    own = type(module).__module__.startswith(("torch.nn.", "torch.ao.", "torch.jit."))
    return own and not isinstance(module, _CONTAINERS) and type(module) is not nn.Module


@dataclass
class Trace:
    """The forward pass of `module`, which the user's model calls `name`."""

    name: str
    module: nn.Module
    graph: fx.Graph
    # Targets of the graph that are not in the module's tree.
    extras: dict[str, Any] = field(default_factory=dict)
    changed: bool = False

    def full_name(self, node: fx.Node) -> str:
        return f"{self.name}.{node.target}".lstrip(".")

    def target(self, node: fx.Node) -> Any:
        """The module, attribute, function or method name behind a node."""
        if node.op not in ("call_module", "get_attr"):
            return node.target
        path = str(node.target)
        return self.extras[path] if path in self.extras else operator.attrgetter(path)(self.module)

    def compile(self, graph: fx.Graph) -> fx.GraphModule:
        """Runnable code for `graph`, with flat names: each dot would cost a look-up per call."""
        flat = fx.Graph(tracer_cls=_Tracer)
        flat.output(flat.graph_copy(graph, {}))
        targets = {}
        for node in flat.nodes:
            if node.op in ("call_module", "get_attr"):
                targets[f"at_{node.name}"] = self.target(node)
                node.target = f"at_{node.name}"
        return fx.GraphModule(targets, flat)

    def install(self) -> None:
        # The module itself stays, since code that was not traced may read its attributes.
        if self.changed:
            self.module.forward = self.compile(self.graph).forward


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


class _Proxy(fx.Proxy):
    """fx's own proxy records `a += b` as `a + b`, which other holders of `a` would not see."""


def _record_in_place(op: Any) -> None:
    def method(self: fx.Proxy, other: Any) -> Any:
        return self.tracer.create_proxy("call_function", op, (self, other), {})

    setattr(_Proxy, f"__{op.__name__}__", method)


for _op in _IN_PLACE:
    _record_in_place(_op)


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True
    whole: Collection[str] = ()

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        ours = type(m).__module__.startswith("torchmedic.rewrite.")
        return ours or is_builtin(m) or has_hooks(m) or module_qualified_name in self.whole


def _state(module: nn.Module) -> list[Any]:
    """What a forward pass could change on the side, which a trace would do only once."""
    attributes = [
        (name, id(value), len(value) if isinstance(value, list | dict | set) else 0)
        for part in module.modules()
        for name, value in vars(part).items()
        if not name.startswith("_tensor_constant")
    ]
    numpy_state: Any = np.random.get_state()
    generators = torch.get_rng_state().tolist(), random.getstate(), numpy_state[2]
    return [attributes, generators]


def _takes_only_required_arguments(module: nn.Module) -> bool:
    """A trace would take one side of each `if mask is None`, and keep to it."""
    parameters = inspect.signature(type(module).forward).parameters.values()
    return all(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)


def _try_trace(name: str, module: nn.Module, whole: Collection[str]) -> Trace | None:
    if "forward" in vars(module) or not _takes_only_required_arguments(module):
        return None
    scratch, tracer = clone(module), _Tracer()
    prefix = f"{name}." if name else ""
    tracer.whole = {other.removeprefix(prefix) for other in whole if other.startswith(prefix)}
    before = _state(scratch)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            graph = tracer.trace(scratch)
    except Exception:  # Tracing runs user code on stand-ins, so anything may be raised.
        return None
    # Generated code rebinds the left side of `a += b`: wrong for a number that is used again.
    reused = (n for n in graph.nodes if n.target in _IN_PLACE and max(n.args[0].users) > n)
    if _state(scratch) != before or any(reused):
        return None
    for node in graph.nodes:
        node.type = None
    constants = {k: v for k, v in vars(scratch).items() if k not in vars(module)}
    return Trace(name, module, graph, constants)


def trace_largest(root: nn.Module, whole: Collection[str], alone: Collection[str]) -> list[Trace]:
    """Trace `root` or, failing that, its children, and so on down.

    A module in `whole` is not traced through, but its children may be traced. Nothing within a
    module in `alone` is traced.
    """
    traces: list[Trace] = []
    pending, seen = [("", root)], set()
    while pending:
        name, module = pending.pop()
        if (
            module in seen
            or name in alone
            or is_builtin(module)
            or not any(module.named_children())
        ):
            continue
        seen.add(module)
        trace = None if name in whole else _try_trace(name, module, {*whole, *alone})
        if trace:
            traces.append(trace)
            calls = [node for node in trace.graph.nodes if node.op == "call_module"]
            pending += [(trace.full_name(node), trace.target(node)) for node in calls]
        else:
            pending += [(f"{name}.{k}".lstrip("."), child) for k, child in module.named_children()]
    return traces
