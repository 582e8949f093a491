"""Finds the models that a recipe names, as the program calls them."""

import functools
import os
import sys
import threading
import weakref
from pathlib import Path
from types import FrameType, FunctionType
from typing import Any

from torch import nn

from torchmedic.capture.inject.delivery import Delivery
from torchmedic.capture.inject.supervisor import Supervisor
from torchmedic.capture.outermost import Call, watch
from torchmedic.core import matches
from torchmedic.records.recipe import Recipe
from torchmedic.records.run_options import RunOptions
from torchmedic.runtime.fork import end_threads_before_fork
from torchmedic.runtime.forward import Forward, Method
from torchmedic.runtime.identity import identify

_OUR_CALLERS = ("torchmedic.runtime.", "torchmedic.worker.")


def watch_for(options: RunOptions) -> None:
    if not (options.recipe and options.recipe.models and options.recipe_path):
        return
    matcher = _Matcher(options.recipe, options.recipe_path)
    watch(matcher.handle, matcher.entry_methods, matcher.notice)
    matcher.notice_eval()
    # What is registered first runs last, and rewriting starts the threads that must end.
    end_threads_before_fork()
    os.register_at_fork(before=matcher.before_fork, after_in_child=matcher.after_fork)


class _Matcher:
    def __init__(self, recipe: Recipe, path: Path) -> None:
        self.recipe, self.path = recipe, path
        # By the name of a class: the methods by which its models are rewritten.
        self.methods: dict[str, set[str]] = {}
        for model in recipe.models.values():
            self.methods.setdefault(model.class_name, {"forward"}).update(model.calls)
        self.lock = threading.RLock()
        # By id, since a module need not be hashable. An entry goes when its module does.
        self.candidates: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self.deliveries: dict[int, Delivery | None] = {}

    def entry_methods(self, kind: type[nn.Module]) -> list[str]:
        methods = list(self.methods.get(kind.__name__, ()))
        if methods and not isinstance(getattr(kind, "forward", None), FunctionType):
            methods.append("__call__")  # TorchScript's forward cannot be watched.
        return methods

    def notice(self, module: nn.Module) -> None:
        if type(module).__name__ in self.methods:
            self.candidates[id(module)] = module

    def notice_eval(self) -> None:
        plain = nn.Module.eval

        @functools.wraps(plain)
        def noticing(module: nn.Module) -> nn.Module:
            result = plain(module)
            if delivery := self.deliveries.get(id(module)):
                delivery.after_eval()
            return result

        nn.Module.eval = noticing  # type: ignore[method-assign,assignment]

    def handle(self, call: Call) -> Any:
        module = call.module
        if call.method not in self.methods.get(type(module).__name__, ()):
            return call.ignore()
        delivery = self.deliveries.get(id(module))
        if id(module) not in self.deliveries and not _called_by_torchmedic():
            delivery = self._match(module)
        if delivery is None:
            return call.run()
        return delivery.call(call, lambda: _run_as_it_now_is(call))

    def _match(self, module: nn.Module) -> Delivery | None:
        with self.lock:
            if id(module) in self.deliveries:
                return self.deliveries[id(module)]
            if isinstance(vars(module).get("forward"), Forward):
                return None  # The program has used apply() itself.
            identity = identify(module)
            if identity is None:
                return None  # Its lazy layers get their shapes in this call.
            table = self.recipe.find(*identity)
            if table is None:
                for name, model in self.recipe.models.items():
                    if model.class_name == type(module).__name__:
                        matches.note(name, matched=False)
            return self._register(module, table)

    def _table_of(self, module: nn.Module) -> str | None:
        identity = identify(module)
        return self.recipe.find(*identity) if identity else None

    def _register(self, module: nn.Module, table: str | None) -> Delivery | None:
        delivery = None
        if table is not None:
            delivery = Delivery(module, table, self.recipe, self.path)
            # A model within this one is rewritten with it, and is never seen on its own.
            for part in list(module.modules())[1:]:
                if type(part).__name__ in self.methods and (inner := self._table_of(part)):
                    matches.note(inner)
        self.deliveries[id(module)] = delivery
        weakref.finalize(module, self.deliveries.pop, id(module), None).atexit = False
        return delivery

    def before_fork(self) -> None:
        """Rewrite what a server has preloaded, so that its workers share the packed weights."""
        with self.lock:
            for module in list(self.candidates.values()):
                if id(module) in self.deliveries or "_modules" not in vars(module):
                    continue
                table = self._table_of(module)
                if table and "forward" not in vars(module):
                    delivery = self._register(module, table)
                    assert delivery
                    delivery.prepare()

    def after_fork(self) -> None:
        """Threads that held a lock, or were within a call, do not exist in the child."""
        self.lock = threading.RLock()
        for delivery in filter(None, list(self.deliveries.values())):
            delivery.reset_locks()


def _run_as_it_now_is(call: Call) -> Any:
    """The method was looked up on the class, and the model may have got a faster one since."""
    faster = vars(call.module).get(call.method)
    if (
        not isinstance(faster, Forward | Method)
        or call.function is not getattr(type(call.module), call.method, None)
        or getattr(faster, "own", None) is not None
        or faster.entry.calls.thread.inside
    ):
        return call.run()
    supervisor = faster.entry.supervisor
    if isinstance(supervisor, Supervisor):
        return supervisor.supervise(faster, call.method, call.args, call.kwargs)
    return faster(*call.args, **call.kwargs)


def _called_by_torchmedic() -> bool:
    """The copies that `apply` and the accuracy check run must stay as they are."""
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(_OUR_CALLERS):
        frame = frame.f_back
    return frame is not None
