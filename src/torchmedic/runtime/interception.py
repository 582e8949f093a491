"""Gets between a program and its modules' methods, with nothing stored in any module.

A method is replaced on its class by an interceptor. Read from the class, or on a module that
nothing serves, that gives the method itself. So a model's own code, and whatever inspects, copies
or pickles it, meets nothing of ours.

A module's server takes each call of it. Before that, handlers see the outermost calls of all.
"""

import functools
import inspect
import operator
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from types import FunctionType, MethodType
from typing import Any, Protocol

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

_FORWARD = ("__call__", "forward")


@dataclass
class Call:
    module: nn.Module
    # "forward" stands for `module(...)` too.
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    function: Callable[..., Any]
    # Whether some `forward` ran in it, which is known only after `run`. `save_pretrained` is a
    # method as `generate` is, and this tells them apart.
    computed: bool = False
    # Those that have yet to get the call. The last comes next.
    handlers: tuple["Handler", ...] = ()
    # As the class calls it.
    name: str = "forward"

    def run(self) -> Any:
        if self.handlers:
            return self.handlers[-1](replace(self, handlers=self.handlers[:-1]))
        return _serve(self.function, self.name, self.module, self.args, self.kwargs)

    def run_watched(self) -> Any:
        """Run it as if it were no module's, so that the handler gets the calls within."""
        _thread.call = None
        try:
            return self.run()
        finally:
            _thread.call = self

    def ignore(self) -> Any:
        """Run it as if this handler had not been there."""
        return self.run() if len(_handlers) > 1 else self.run_watched()


# It must return `call.run()`. Any thread may be in it.
Handler = Callable[[Call], Any]


class Server(Protocol):
    # The methods whose calls it takes.
    methods: set[str]

    def __call__(
        self, function: Any, name: str, module: nn.Module, args: Any, kwargs: Any, /
    ) -> Any: ...


class _Thread(threading.local):
    call: Call | None = None


_thread = _Thread()
# There are two in a rerun, where the recorder stands around what `run` does.
_handlers: list[Handler] = []
# By the module's id, since a module need not be hashable. An entry goes when its module does.
servers: dict[int, Server] = {}


def serve(module: nn.Module, server: Server) -> None:
    if id(module) not in servers:
        weakref.finalize(module, servers.pop, id(module), None).atexit = False
    servers[id(module)] = server
    for name in server.methods:
        _intercept(type(module), name)


def as_met_by(module: nn.Module, method: Any) -> Any:
    """A class's `method`, without an interceptor that stands there for other modules."""
    if not isinstance(method, _Interceptor):
        return method
    server = servers.get(id(module))
    return method if server and method.name in server.methods else method.__wrapped__


def _serve(function: Any, name: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
    server = servers.get(id(module))
    if server is None or name not in server.methods:
        return function(module, *args, **kwargs)
    return server(function, name, module, args, kwargs)


def public_methods(kind: type[nn.Module]) -> list[str]:
    """The ways into a module of this class, leaving out those of every module, such as `to`."""
    if kind.__module__.startswith("torch.nn."):
        return list(_FORWARD)
    own = [name for name in dir(kind) if not name.startswith("_") and not hasattr(nn.Module, name)]
    return [*_FORWARD, *own]


def watch(
    handler: Handler,
    methods: Callable[[type[nn.Module]], Iterable[str]] = public_methods,
    on_new_module: Callable[[nn.Module], None] | None = None,
) -> None:
    """Hand `handler` each outermost call of `methods(type(module))`, of modules made from now on.

    Modules that `handler` itself calls are not seen. A handler gets a call before those that began
    to watch earlier, and each also gets the methods that the others asked for.
    `on_new_module` gets each module while it is still empty.
    """
    _handlers.append(handler)
    seen: weakref.WeakSet[type] = weakref.WeakSet()

    def noticing(original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def notice(module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
            kind = type(module)
            if not is_dynamo_compiling() and kind not in seen:
                for name in methods(kind):
                    _intercept(kind, name)
                seen.add(kind)
            original(module, *args, **kwargs)
            if on_new_module and not is_dynamo_compiling():
                on_new_module(module)

        return notice

    # A module that is unpickled or copied gets `__setstate__` in place of `__init__`.
    for name in ("__init__", "__setstate__"):
        setattr(nn.Module, name, noticing(getattr(nn.Module, name)))
    # A child that is forked within a method, to serve in a pool, makes calls of its own.
    os.register_at_fork(after_in_child=lambda: setattr(_thread, "call", None))


def watch_existing_classes(kind: type = nn.Module) -> None:
    """For modules that were made before `watch`."""
    children: list[type] = type.__subclasses__(kind)
    for child in children:
        _intercept(child, "forward")
        watch_existing_classes(child)


def _intercept(kind: type, name: str) -> None:
    owner = next((base for base in kind.__mro__ if name in vars(base)), None)
    function = vars(owner)[name] if owner else None
    if type(function) is not FunctionType or (owner is nn.Module and name == "forward"):
        return
    # These return before they compute, so the calls that they make are the outermost ones.
    lazy = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    if not any(test(function) for test in lazy):
        setattr(owner, name, _Interceptor(function, name))


class _Interceptor:
    """The descriptor that stands on a class in place of `function`."""

    def __init__(self, function: FunctionType, name: str) -> None:
        self.__wrapped__ = function
        # TorchDynamo traces this object's methods, but checks its guards on what `__get__` returns.
        # So the function too needs the attribute by which they find it.
        self._unwatched = vars(function)["_unwatched"] = function
        self.name, self.is_forward = name, name in _FORWARD
        self.proxy = _Proxy(self)

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None:
            return self._unwatched
        if is_dynamo_compiling():  # It cannot trace the making of a bound method.
            return functools.partial(self.__wrapped__, module)
        call = _thread.call
        if call is not None and self.is_forward:
            call.computed = True
        if id(module) in servers or (call is None and _handlers):
            return MethodType(self.proxy, module)
        return MethodType(self.__wrapped__, module)

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A mixin's method may also serve classes that are no modules.
        if is_dynamo_compiling() or not isinstance(module, nn.Module):
            return self._unwatched(module, *args, **kwargs)
        if not _handlers or _thread.call is not None or torch._C._is_tracing():
            return _serve(self.__wrapped__, self.name, module, args, kwargs)
        method, handlers = "forward" if self.is_forward else self.name, tuple(_handlers[:-1])
        call = Call(
            module, method, args, kwargs, self.__wrapped__, self.is_forward, handlers, self.name
        )
        try:
            _thread.call = call
            return _handlers[-1](call)
        finally:
            _thread.call = None

    def __getattr__(self, name: str) -> Any:
        """TorchDynamo takes it from the class's dict, and reads its code and its globals."""
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> Any:
        """A class that is pickled by value gets its plain function back."""
        return operator.getitem, ((self.__wrapped__,), 0)


class _Proxy:
    """Calls the interceptor, and looks like its function to `inspect` and TorchScript."""

    def __init__(self, interceptor: _Interceptor) -> None:
        self._interceptor = interceptor

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return object.__getattribute__(self, "_interceptor")(*args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_interceptor").__wrapped__, name)
