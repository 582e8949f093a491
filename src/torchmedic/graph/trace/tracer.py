"""Writes each torch function that a call uses into a graph, as it runs on the real tensors."""

import math
import sys
import weakref
from collections.abc import Callable, Sequence
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchmedic.calls.layout import shares_memory
from torchmedic.graph.interpreter import flat_results
from torchmedic.graph.ir import Graph, Meta, Node, NoGraph, Place, nodes_in, substitute
from torchmedic.graph.trace import operators
from torchmedic.graph.trace.allowed import is_immutable
from torchmedic.graph.trace.symbols import Numbers, fixed, is_symbol, traced_value
from torchmedic.graph.trace.watch import Watch, users_line

_MAX_NODES = 50_000
_MODULE_CALL = nn.Module._call_impl.__code__
_DISPATCH_TESTS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
_PLAIN_RESULTS = ("__int__", "__float__", "__index__")


class Tracer(TorchFunctionMode):
    def __init__(
        self, watch: Watch, place_of: Callable[[nn.Module | None], str], symbolic: bool
    ) -> None:
        """`place_of` names a module, and raises for one that must not be in a graph."""
        super().__init__()
        self.graph = Graph()
        self.numbers = Numbers(self.graph)
        self.weights: dict[int, Node] = {}
        # Whether the Python asked if a tensor requires gradients.
        self.reads_requires_grad = False
        self.objection: NoGraph | None = None
        self._watch, self._name_of, self._symbolic = watch, place_of, symbolic
        self._nodes: dict[int, tuple[weakref.ref[Tensor], Node]] = {}
        self._sizes: dict[tuple[Node, int], Any] = {}
        self._opened: dict[Any, Any] = {}
        self._has_result = False

    def add_input(self, position: int, value: Any, varies: bool) -> Any:
        """What the traced call gets in place of `value`."""
        if not isinstance(value, Tensor):
            symbol = self.numbers.symbol(self.graph.add("input", target=position, meta=value))
            return symbol if varies and self._symbolic else fixed(symbol)
        alias = value.view_as(value) if value.requires_grad else value.detach()
        node = self.graph.add("input", target=position, meta=Meta.of(value))
        self._bind(alias, node)
        for dim, size in enumerate(value.shape):
            # A dimension of 1 hides the layout, so what is traced with one holds only for one.
            if size <= 1:
                self._sizes[node, dim] = fixed(self._size(node, dim))
        return alias

    def has_made(self, value: Any) -> bool:
        return id(value) in self._nodes and self._nodes[id(value)][0]() is value

    def node_of(self, tensor: Tensor) -> Node:
        if self.has_made(tensor):
            return self._nodes[id(tensor)][1]
        if id(tensor) not in self._watch.state.seen:
            raise NoGraph("it makes a tensor in a way that a trace cannot see, such as from NumPy")
        if type(tensor) not in (Tensor, nn.Parameter) or not tensor.is_cpu or tensor.is_nested:
            raise NoGraph(f"a weight is no ordinary CPU tensor, but a {type(tensor).__name__}")
        if id(tensor) not in self.weights:
            self.weights[id(tensor)] = self.graph.add("weight", target=tensor, meta=Meta.of(tensor))
        return self.weights[id(tensor)]

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if opened := self._open(function):
            with self:
                return opened(*args, **(kwargs or {}))
        self._watch.paused, self._has_result = True, False
        try:
            return self._record(function, args, kwargs or {})
        except NoGraph as objection:
            objection.line = users_line(sys._getframe())
            self.objection = objection
            raise
        except Exception as error:  # The Python may catch it and go on, which is a branch.
            if self._has_result:  # So the fault is ours.
                self._watch.fault = error
            self.objection = NoGraph(f"an operator raises {type(error).__name__}")
            raise
        finally:
            self._watch.paused = False

    def _open(self, function: Any) -> Any:
        """A function of torch.nn.functional, made to run its body in place of coming here."""
        if type(function) is not FunctionType or function.__module__ != nn.functional.__name__:
            return None
        if function not in self._opened:
            code, opened = function.__code__, None
            if any(test in code.co_names for test in _DISPATCH_TESTS):
                namespace = function.__globals__ | dict.fromkeys(_DISPATCH_TESTS, lambda *_: False)
                opened = FunctionType(
                    code, namespace, None, function.__defaults__, function.__closure__
                )
                opened.__kwdefaults__ = function.__kwdefaults__
            self._opened[function] = opened
        return self._opened[function]

    def _record(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = operators.name_of(function)
        if name == "_set_grad_enabled":
            return function(*args, **kwargs)
        if name in operators.STATIC or (name == "type" and len(args) == 1 and not kwargs):
            self.reads_requires_grad |= name == "requires_grad"
            for tensor in filter(torch.is_tensor, args):
                self.node_of(tensor)
            return function(*map(fixed, args), **kwargs)
        if name in ("shape", "size", "numel", "nelement", "__len__", "is_contiguous"):
            return self._tell_size(name, *args, **kwargs)

        operators.require_repeatable(name, args, kwargs)
        if torch.is_autocast_enabled("cpu"):
            raise NoGraph("it turns autocast on")
        if len(self.graph.nodes) > _MAX_NODES:
            raise NoGraph(f"it has more than {_MAX_NODES} operators")
        if name == "tolist":  # The lists are nested by the sizes.
            list(map(fixed, self._tell_size("size", args[0])))
        self.graph.current = Node("input", place=self._place())
        given: dict[Node, Any] = {}
        node_args = self._arguments(tuple(args), given)
        node_kwargs = {key: self._arguments(value, given) for key, value in kwargs.items()}
        writes = operators.writes_first_argument(name)
        if writes:
            written = next(nodes_in(node_args[:1]), None)
            if not written or written is not node_args[0] or written.root.op in ("input", "weight"):
                raise NoGraph("it writes to a tensor that was there before the call")
        real_args, real_kwargs = substitute((node_args, node_kwargs), given.__getitem__)
        result = function(*real_args, **real_kwargs)
        self._has_result = True
        node = self.graph.add(
            "torch",
            *node_args,
            kwargs=node_kwargs,
            target=function,
            name=name,
            writes=writes,
            grad_enabled=torch.is_grad_enabled(),
        )
        if writes:
            node.base = node_args[0]
        if not isinstance(result, tuple | list):
            symbol = self._result(node, result, given)
            return fixed(symbol) if name in _PLAIN_RESULTS else symbol
        node.meta = [None] * len(flat_results(result))
        return self._results(node, result, given, iter(range(len(node.meta))))

    def _arguments(self, value: Any, given: dict[Node, Any]) -> Any:
        if isinstance(value, Tensor) or is_symbol(value):
            node = self.node_of(value) if isinstance(value, Tensor) else self.numbers.operand(value)
            given[node] = traced_value(value)
            return node
        if isinstance(value, tuple | list):
            items = [self._arguments(item, given) for item in value]
            return items if isinstance(value, list) else tuple(items)
        if isinstance(value, slice):
            return slice(*self._arguments((value.start, value.stop, value.step), given))
        if not is_immutable(value) and not any(value is kind for kind in (bool, int, float)):
            raise NoGraph(f"it hands torch a {type(value).__name__}")
        return value

    def _results(self, source: Node, result: Any, given: dict[Node, Any], places: Any) -> Any:
        if isinstance(result, tuple | list):
            return type(result)([self._results(source, item, given, places) for item in result])
        node = self.graph.add("result", source, target=next(places), name=source.name)
        node.grad_enabled = source.grad_enabled
        symbol = self._result(node, result, given)
        source.meta[node.target] = node.meta
        return symbol

    def _result(self, node: Node, result: Any, given: dict[Node, Any]) -> Any:
        if result is None:
            return None
        if type(result) in (int, float, bool):
            node.meta = result
            if type(result) is bool:
                return self.numbers.check("check_eq", self.numbers.symbol(node), True)
            symbol = self.numbers.symbol(node)
            return symbol if self._symbolic else fixed(symbol)
        if type(result) not in (Tensor, nn.Parameter) or not result.is_cpu or result.is_nested:
            raise NoGraph(f"{node.name} gives no ordinary CPU tensor")
        node.meta = Meta.of(result)
        if not node.writes:
            node.base = next(
                (n for n, t in given.items() if n.is_tensor and shares_memory(t, result)), None
            )
            node.is_view = node.base is not None
            if not node.is_view and node.name in operators.VIEW_OR_COPY:
                node.base = next(iter(given))
        if id(result) not in self.weights:
            self._bind(result, node)
        return result

    def _bind(self, tensor: Tensor, node: Node) -> None:
        self._nodes[id(tensor)] = weakref.ref(tensor), node

    def _size(self, node: Node, dim: int) -> Any:
        if node.op == "weight" and node.meta.order is not None:
            return node.meta.shape[dim]
        if (node, dim) not in self._sizes:
            size = self.numbers.symbol(self.graph.add("size", node, dim, meta=node.meta.shape[dim]))
            self._sizes[node, dim] = size if self._symbolic else fixed(size)
        return self._sizes[node, dim]

    def _tell_size(self, name: str, tensor: Tensor, dim: Any = None, **options: Any) -> Any:
        node = self.node_of(tensor)
        if name == "__len__" or dim is not None:
            return self._size(node, range(tensor.dim())[fixed(dim) or 0])
        sizes = [self._size(node, each) for each in range(tensor.dim())]
        if name in ("shape", "size"):
            return torch.Size(sizes)
        if name != "is_contiguous":
            return math.prod(sizes)
        # The layouts of the inputs are fixed, so the answer depends on the sizes alone: on which
        # are 0 or 1 and, after slicing, on all of them.
        while node.base and node.name not in ("__getitem__", "narrow"):
            node = node.base
        if node.base:
            sizes += [self._size(node.base, each) for each in range(node.base.meta.rank)]
        for size in sizes:
            if node.base or size <= 1:
                fixed(size)
        return tensor.is_contiguous(**options)

    def _place(self) -> Place:
        frame: FrameType | None = sys._getframe()
        line, computes_weight = users_line(frame), False
        while frame and frame.f_code is not _MODULE_CALL and frame.f_code is not Watch.run.__code__:
            computes_weight |= str(frame.f_globals.get("__name__")).startswith("torch.nn.utils.")
            frame = frame.f_back
        module = frame.f_locals["self"] if frame and frame.f_code is _MODULE_CALL else None
        name = self._name_of(module)
        return Place(name, line, computes_weight or "parametrizations" in name.split("."))
