"""Runs a function on stand-ins, and records what it does."""

import builtins
import functools
import operator
import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.jit._trace import is_tracing
from torch.nn.modules import module as torch_module

from torchmedic.runtime.forward import Forward
from torchmedic.runtime.guards import MISSING
from torchmedic.runtime.tracing import allowed
from torchmedic.runtime.tracing.bytecode import objection
from torchmedic.runtime.tracing.graph import Trace, require_rank
from torchmedic.runtime.tracing.reading import read_attribute, read_from_super
from torchmedic.runtime.tracing.standins import (
    Reference,
    Symbol,
    Untraceable,
    held,
    is_constant,
    node_of,
    unpack,
)

# In the arguments of `Tracer.run`, a tensor that the graph takes as an input.
TENSOR: Any = type("Tensor", (), {})()
# Attributes of torch's layers that no pass depends on.
_DESCRIPTIVE = {
    *("in_channels", "out_channels", "in_features", "out_features", "num_features"),
    *("transposed", "output_padding", "momentum", "track_running_stats"),
}
_CONTAINERS = (list, dict, OrderedDict)


@dataclass(frozen=True)
class _Method:
    """A method of a symbol or of a plain container, between its look-up and its call."""

    owner: Any
    name: str


@dataclass(frozen=True)
class _Super:
    kind: type
    owner: Any


class _Globals(dict[str, Any]):
    """The globals of a traced function. It stays empty, so that each look-up comes here."""

    def __init__(self, tracer: "Tracer", real: dict[str, Any]) -> None:
        super().__init__(__builtins__={})
        self._tracer, self._real = tracer, real

    def __missing__(self, name: str) -> Any:
        value = self._tracer.trace.guards.item(self._real, name)
        return self._tracer.wrap(getattr(builtins, name) if value is MISSING else value)


class Tracer:
    """Fills `trace`. After a failure, its guards say for how long another try would fail too.

    `names` are the model's modules. Those that are `exempt` are called by the graph as they are.
    """

    def __init__(self, names: Mapping[nn.Module, str], exempt: Callable[[str], bool]) -> None:
        self.trace = Trace()
        self._names, self._is_exempt = names, exempt
        self._guards, self._graph = self.trace.guards, self.trace.graph
        self._writing_message = False

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Trace the class's own `forward` of `module`. Each argument is a constant or TENSOR."""

        def argument(value: Any) -> Any:
            return Symbol(self, self._graph.placeholder("x"), True) if value is TENSOR else value

        self._require_no_hooks(torch_module._global_forward_hooks)
        self._require_no_hooks(torch_module._global_forward_pre_hooks)
        forward = self._guards.attribute(self._guards.type_of(module), "forward")
        args = (self.wrap(module), *map(argument, args))
        try:
            output = self.call(forward, args, {k: argument(v) for k, v in kwargs.items()})
            self._add("output", "output", (self._unwrap(output, is_output=True),), {})
        except Exception as error:  # The user's code ran on stand-ins, so anything may be raised.
            raise Untraceable(_explain(error)) from None
        self.trace.drop_unused_reads()

    # Values on their way into the traced function, and out of it.

    def wrap(self, value: Any) -> Any:
        if is_constant(value):
            return value
        if type(value) in (tuple, torch.Size):
            return tuple(map(self.wrap, value))
        if isinstance(value, Tensor):
            raise Untraceable("it reads a tensor that is no attribute of a module")
        return Reference(self, value)

    def _unwrap(self, value: Any, is_output: bool = False) -> Any:
        """`value` as an argument of a node."""
        kind, unwrap = type(value), functools.partial(self._unwrap, is_output=is_output)
        if kind is Symbol:
            return node_of(value)
        if is_constant(value):
            return value
        if kind in (tuple, list):
            return kind(map(unwrap, value))
        if kind is dict:
            return {key: unwrap(item) for key, item in value.items()}
        if kind is slice:
            return slice(*map(unwrap, (value.start, value.stop, value.step)))
        if kind is Reference and type(held(value).value) is list and not is_output:
            return list(map(unwrap, value))
        raise Untraceable("it passes on an object that is neither a tensor nor a constant")

    def _add(self, op: str, target: Any, args: Any, kwargs: dict[str, Any]) -> fx.Node:
        if self._writing_message:
            raise Untraceable("it turns a tensor or a size into text")
        if op != "output":
            args, kwargs = self._unwrap((tuple(args), kwargs))
        return self._graph.create_node(op, target, args, kwargs, name="node")

    def record(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Symbol:
        return Symbol(self, self._add("call_function", function, args, kwargs))

    def message_text(self) -> str:
        """The text of a symbol in an f-string, which only `torch._assert` may then be given."""
        self._writing_message = True
        return "?"

    # Reading.

    def attribute(self, owner: Any, name: str) -> Any:
        if type(owner) is Symbol:
            if name in allowed.TENSOR_PROPERTIES:
                result = self.record(getattr, owner, name)
                # A check of the rank later needs the symbol itself, and not only its node.
                node_of(result).meta["owner"] = owner
                return result
            if allowed.is_tensor_method(name):
                return Reference(self, _Method(owner, name))
            raise Untraceable(f"it reads {name} of a tensor")

        real = held(owner).value
        if type(real) in _CONTAINERS:
            return Reference(self, _Method(real, name))
        if type(real) is _Super:
            found, real = read_from_super(self._guards, real.kind, real.owner, name), real.owner
        else:
            found = read_attribute(self._guards, real, name)
        if found is MISSING:
            raise AttributeError(f"{type(real).__name__} has no attribute {name!r}")
        if isinstance(found, property):
            return self.call(found.fget, (self.wrap(real),), {})
        if isinstance(found, Tensor) and isinstance(real, nn.Module) and real in self._names:
            path = f"{self._names[real]}.{name}".lstrip(".")
            return Symbol(self, self._add("get_attr", self._register(path, found), (), {}), True)
        return self.wrap(found)

    def _register(self, path: str, value: Any) -> str:
        self.trace.objects[path] = value
        return path

    def container_method(self, container: Any, name: str, *args: Any) -> Any:
        if type(container) not in _CONTAINERS:
            return self._special_method(container, name, args)
        self._guards.contents(container)
        if name == "__bool__":
            return bool(container)
        if name not in (
            "__len__",
            "__iter__",
            "__getitem__",
            "__contains__",
            "keys",
            "values",
            "items",
            "get",
        ):
            raise Untraceable(f"it calls {name} on a container that outlives the call")
        if isinstance(container, dict):
            copy: Any = {self.wrap(key): self.wrap(item) for key, item in container.items()}
        else:
            copy = list(map(self.wrap, container))
        return getattr(copy, name)(*args)

    def _special_method(self, owner: Any, name: str, args: tuple[Any, ...]) -> Any:
        kind = self._guards.type_of(owner)
        method = self._guards.attribute(kind, name)
        if name == "__bool__" and method is MISSING:
            return not hasattr(kind, "__len__") or self._special_method(owner, "__len__", ()) > 0
        if type(method) is not FunctionType:
            raise Untraceable(f"it uses {name} of a {kind.__name__}")
        return self.call(method, (self.wrap(owner), *args), {})

    # Calling.

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(function, nn.Module):
            return self._call_module(function, args, kwargs)
        if type(function) is _Method and type(function.owner) is Symbol:
            operands = (function.owner, *args)
            return Symbol(self, self._add("call_method", function.name, operands, kwargs))
        if type(function) is _Method:
            return self.container_method(function.owner, function.name, *args, *kwargs.values())
        if type(function) is MethodType:
            return self.call(function.__func__, (self.wrap(function.__self__), *args), kwargs)
        if type(function) is functools.partial:
            self._guards.contents(function.keywords)
            bound = {name: self.wrap(value) for name, value in function.keywords.items()}
            return self.call(function.func, (*self.wrap(function.args), *args), bound | kwargs)

        for known, handler in _SPECIAL:
            if function is known:
                return handler(self, *args, **kwargs)
        if allowed.is_operator(function):
            return self.record(function, *args, **kwargs)
        if allowed.is_arithmetic(function) and any(type(value) is Symbol for value in args):
            return self.record(function, *args, **kwargs)
        if allowed.is_arithmetic(function) or allowed.is_arranging(function):
            return function(*args, **kwargs)
        if allowed.only_logs_usage(function):
            return None
        if type(function) is FunctionType:
            return self._sandboxed(function)(*args, **kwargs)
        raise Untraceable(f"it calls {getattr(function, '__name__', type(function).__name__)}")

    def _sandboxed(self, function: FunctionType) -> FunctionType:
        """The same code, with stand-ins for its globals, its closure and its defaults."""
        code = self._guards.attribute(function, "__code__")
        if problem := objection(code, code.co_freevars):
            raise Untraceable(f"{problem}, in {code.co_qualname}")
        contents = [self._guards.attribute(c, "cell_contents") for c in function.__closure__ or ()]
        cells = tuple(CellType(self.wrap(value)) for value in contents)
        defaults = self.wrap(self._guards.attribute(function, "__defaults__"))
        copy = FunctionType(code, _Globals(self, function.__globals__), None, defaults, cells)
        copy.__kwdefaults__ = {k: self.wrap(v) for k, v in (function.__kwdefaults__ or {}).items()}
        return copy

    def _require_no_hooks(self, hooks: dict[int, Any], owner: str = "every module") -> None:
        self._guards.contents(hooks)
        if hooks:
            raise Untraceable(f"there is a hook on {owner}")

    def _call_module(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        guards, name = self._guards, self._names.get(module)
        kind = guards.type_of(module)
        for table in ("_forward_hooks", "_forward_pre_hooks"):
            self._require_no_hooks(guards.item(vars(module), table), name or kind.__name__)
        override = guards.item(vars(module), "forward")
        ordinary = kind.__call__ is nn.Module.__call__ and module._compiled_call_impl is None
        if not ordinary or not (override is MISSING or _wraps_class_forward(override, module)):
            raise Untraceable(f"{name or kind.__name__} is called in a way of its own")
        forward = guards.attribute(kind, "forward")
        if self._graph is self.trace.graph and not (name and self._is_exempt(name)):
            self.trace.modules.add(module)

        if allowed.is_torch_layer(module, forward):
            self._guard_settings(module)
            skippable = allowed.does_nothing(module) and not (name and self._is_exempt(name))
            if skippable and len(args) == 1 and type(args[0]) is Symbol:
                return args[0]
        elif name and self._is_exempt(name):
            self._check_and_discard(lambda: self.call(forward, (self.wrap(module), *args), kwargs))
        else:
            return self.call(forward, (self.wrap(module), *args), kwargs)
        if not name:
            raise Untraceable(f"it calls a {kind.__name__} that was not among the model's modules")
        if self._is_exempt(name):
            self.trace.exempt.add(name)
        node = self._add("call_module", self._register(name, module), args, kwargs)
        return Symbol(self, node, allowed.is_torch_layer(module, forward))

    def _guard_settings(self, layer: nn.Module) -> None:
        """Passes read a layer's settings and weights, and may replace its call altogether."""
        for name in vars(layer):
            if not name.startswith("_") and name not in _DESCRIPTIVE:
                self._guards.item(vars(layer), name)
        for table in (layer._parameters, layer._buffers):
            for name in table:
                self._guards.item(table, name)

    def _check_and_discard(self, call: Callable[[], Any]) -> None:
        """Trace a call only to show that it has no side effects and gives one value."""
        graph, self._graph = self._graph, fx.Graph()
        before = {node: dict(node.users) for node in graph.nodes}
        if type(call()) is not Symbol:
            raise Untraceable("a module that the recipe exempts returns several values")
        for node, users in before.items():
            node.users = users
        self._graph = graph

    # Functions that mean something else while tracing.

    def _isinstance(self, value: Any, kinds: Any) -> bool:
        kinds = tuple(held(kind).value for kind in (kinds if type(kinds) is tuple else (kinds,)))
        if type(value) is Reference:
            return issubclass(self._guards.type_of(held(value).value), kinds)
        if type(value) is not Symbol:
            return isinstance(value, kinds)
        if _is_size(node_of(value)):
            return issubclass(int, kinds)
        if not held(value).is_tensor or any(
            k is not Tensor and issubclass(k, Tensor) for k in kinds
        ):
            raise Untraceable("it tests the type of a computed value")
        return issubclass(Tensor, kinds)

    def _getattr(self, owner: Any, name: str, default: Any = MISSING) -> Any:
        if type(owner) is Symbol and default is not MISSING:
            raise Untraceable("it tests for an attribute of a computed value")
        return getattr(owner, name) if default is MISSING else getattr(owner, name, default)

    def _hasattr(self, owner: Any, name: str) -> bool:
        absent = object()
        return self._getattr(owner, name, absent) is not absent

    def _super(self, *args: Any) -> Reference:
        if not args:
            frame = sys._getframe()
            while frame.f_back and type(frame.f_globals) is not _Globals:
                frame = frame.f_back
            args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        return Reference(self, _Super(*(held(argument).value for argument in args)))

    def _assert(self, condition: Any, message: Any) -> None:
        self._writing_message = False
        if type(condition) is not Symbol:
            assert condition, message
            return
        test = node_of(condition)
        size, rank = test.args if test.target is operator.eq else (None, None)
        is_rank = isinstance(size, fx.Node) and size.target is getattr and size.args[1] == "ndim"
        if not (is_rank and type(rank) is int and self._graph is self.trace.graph):
            self.record(torch._assert, condition, message)
            return
        assert isinstance(size, fx.Node)
        # From here on the tensor is known by the check's result, so the check is one of its steps.
        owner = size.meta["owner"]
        held(owner).value = node_of(self.record(require_rank, owner, rank))

    def _named_children(self, module: Any) -> Any:
        """torch's own method tells modules apart by their hashes, which stand-ins do not have."""
        children = self._guards.item(vars(held(module).value), "_modules")
        self._guards.contents(children)
        return iter(
            [(name, self.wrap(child)) for name, child in held(module).value.named_children()]
        )

    def _dropout(self, input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False) -> Any:
        return input if training is False else self.record(F.dropout, input, p, training, inplace)


_SPECIAL: list[tuple[Any, Callable[..., Any]]] = [
    (isinstance, Tracer._isinstance),
    (getattr, Tracer._getattr),
    (hasattr, Tracer._hasattr),
    (super, Tracer._super),
    (torch._assert, Tracer._assert),
    (nn.Module.named_children, Tracer._named_children),
    (F.dropout, Tracer._dropout),
    # A graph never runs under torch's own tracers.
    (is_tracing, lambda tracer: False),
    (torch.compiler.is_compiling, lambda tracer: False),
]


def _is_size(node: fx.Node) -> bool:
    """Whether `node` is one entry of a tensor's shape."""
    if node.target is not operator.getitem or type(node.args[1]) is not int:
        return False
    source: Any = node.args[0]
    while source.target in (unpack, operator.getitem) and type(source.args[-1]) in (int, slice):
        if source.target is operator.getitem and type(source.args[-1]) is int:
            return False
        source = source.args[0]
    is_shape = source.target is getattr and source.args[1] == "shape"
    return is_shape or (source.target == "size" and len(source.args) == 1 and not source.kwargs)


def _wraps_class_forward(forward: Any, module: nn.Module) -> bool:
    return type(forward) is Forward and forward.module is module and forward.own is None


def _explain(error: Exception) -> str:
    """The cause, and the innermost line of the model's own code."""
    cause = str(error) if isinstance(error, Untraceable) else f"tracing it raised {error!r:.100}"
    frames = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if type(frame.f_globals) is _Globals
    ]
    return f"{cause} ({Path(frames[-1][0]).name}:{frames[-1][1]})" if frames else cause
