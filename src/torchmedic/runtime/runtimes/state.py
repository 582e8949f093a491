"""Guards on all the state that a model's Python can read, for an export that has frozen it."""

import gc
import logging
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from torchmedic.core.errors import Unavailable
from torchmedic.runtime.copying import is_torch_hook
from torchmedic.runtime.guards import Guards
from torchmedic.runtime.structure import is_builtin

# These keep what matters to a model's answer in its modules, and not in their own globals.
_LIBRARIES = {"torch", "torchvision", "timm", "transformers", "numpy", "torchmedic"}
# The parts of the standard library that the user's own code may call.
_PURE_MODULES = {
    *("builtins", "math", "operator", "itertools", "functools", "collections", "contextlib"),
    *("typing", "dataclasses", "enum", "abc", "copy", "re", "inspect", "importlib", "contextvars"),
}
_IMPURE_BUILTINS = {"print", "open", "input", "exec", "eval", "globals"}
_TABLES = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
# nn.Module's own bookkeeping, which a forward pass does not read.
_BOOKKEEPING = vars(nn.Module()).keys() - {"training", *_TABLES, *_HOOKS}


def _package(module_name: Any) -> str:
    return str(module_name).partition(".")[0]


def _is_users(module_name: Any) -> bool:
    package = _package(module_name)
    return package not in _LIBRARIES and package not in sys.stdlib_module_names


class PythonState:
    """Adds to `guards` all that can be reached from the objects that it is shown."""

    def __init__(self, guards: Guards) -> None:
        self.guards = guards
        self._seen: dict[int, Any] = {}

    def add_model(self, root: nn.Module) -> None:
        """The root's hooks and its `forward` run outside the runtime, so they may change."""
        self._seen[id(root)] = root
        self._add_module(root, skipped={*_HOOKS, "forward"})

    def add(self, value: Any) -> None:
        ours = str(type(value).__module__).startswith("torchmedic.")
        if id(value) in self._seen or ours or isinstance(value, ModuleType | logging.Logger):
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self.guards.values_of(value)
        elif isinstance(value, nn.Module):
            self._add_module(value, skipped=set())
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, FunctionType):
            for cell in value.__closure__ or () if _is_users(value.__module__) else ():
                self.add(self.guards.attribute(cell, "cell_contents"))
        elif isinstance(value, MethodType):
            self.add(value.__self__)
        elif isinstance(value, Iterator):
            raise Unavailable(f"the model holds a {type(value).__name__}, whose state is hidden")
        else:
            self._add_data(value)

    def _add_data(self, value: Any) -> None:
        if isinstance(value, list | dict | set | deque):
            self.guards.contents(value)
        if isinstance(value, list | dict | set | deque | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                self.add(item)
        elif type(getattr(value, "__dict__", None)) is dict:
            self.add(vars(value))
            self.add(type(value))
        else:
            for name in getattr(type(value), "__slots__", ()):
                self.add(self.guards.attribute(value, name))

    def _add_module(self, module: nn.Module, skipped: set[str]) -> None:
        self.add(self.guards.type_of(module))
        self.guards.length(vars(module))
        recomputes = any(map(is_torch_hook, module._forward_pre_hooks.values()))
        for name, value in vars(module).items():
            # torch's own layers keep caches under private names, and weight norm sets the weight.
            cache = is_builtin(module) and name.startswith("_") and name not in _TABLES + _HOOKS
            derived = recomputes and isinstance(value, Tensor)
            if not (cache or derived or name in skipped or name in _BOOKKEEPING):
                self.add(self.guards.item(vars(module), name))

    def _add_class(self, kind: type) -> None:
        for parent in kind.__mro__:
            for name, value in vars(parent).items() if _is_users(parent.__module__) else ():
                is_data = not hasattr(type(value), "__get__") and not name.startswith(
                    ("__", "_abc")
                )
                if is_data or isinstance(value, FunctionType):
                    self.add(self.guards.attribute(parent, name))

    @contextmanager
    def watching_globals(self) -> Iterator[None]:
        """Add the globals that the user's code names as it runs, before it can change them.

        Raises `Unavailable` if that code calls something which may act on the outside world.
        """
        started: set[CodeType] = set()
        problems: list[Unavailable] = []

        def on_event(frame: FrameType, event: str, function: Any) -> None:
            try:
                if event == "c_call":
                    owner = function.__module__ or type(function.__self__).__module__
                    _check_call(frame, owner, function.__name__)
                elif event == "call":
                    _check_call(frame.f_back, frame.f_globals.get("__name__"), frame.f_code.co_name)
                    if frame.f_code not in started and _is_users(frame.f_globals.get("__name__")):
                        started.add(frame.f_code)
                        self._add_names(frame.f_globals, frame.f_code.co_names)
            except Unavailable as problem:
                problems.append(problem)

        earlier, collecting = sys.getprofile(), gc.isenabled()
        # A collection runs other libraries' callbacks and finalizers, which are not the model's.
        gc.disable()
        sys.setprofile(on_event)
        try:
            yield
        finally:
            sys.setprofile(earlier)
            if collecting:
                gc.enable()
        if problems:
            raise problems[0]

    def _add_names(self, namespace: dict[str, Any], names: tuple[str, ...]) -> None:
        for name in names:
            value = self.guards.item(namespace, name)
            self.add(value)
            if isinstance(value, ModuleType) and _is_users(value.__name__):
                for inner in names:
                    self.add(self.guards.item(vars(value), inner))


def _check_call(caller: FrameType | None, module_name: Any, name: str) -> None:
    if caller is None or not _is_users(caller.f_globals.get("__name__")):
        return
    package = _package(module_name)
    impure = package in sys.stdlib_module_names and package.lstrip("_") not in _PURE_MODULES
    if (impure and "importlib" not in package) or (
        package == "builtins" and name in _IMPURE_BUILTINS
    ):
        raise Unavailable(
            f"{caller.f_code.co_qualname} calls {package}.{name}, which a runtime would not repeat"
        )
