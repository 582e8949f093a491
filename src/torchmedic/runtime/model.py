"""A model whose calls torchmedic takes, by its root or by any module within it."""

import functools
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from time import perf_counter
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from torchmedic.core.bootstrap import standard_library_first
from torchmedic.core.errors import Unavailable
from torchmedic.graph.options import Options
from torchmedic.runtime import interception
from torchmedic.runtime.context import (
    Context,
    ModuleCall,
    Policy,
    RunningCall,
    run_plain,
    thread,
    torch_intervenes,
)
from torchmedic.runtime.stats import Counts, summarised

if TYPE_CHECKING:
    from torchmedic.runtime.serving.graphs import Graphs

Run = Callable[..., Any]
# Gets the function that makes a call, and the call's arguments.
Wrapper = Callable[[Run, tuple[Any, ...], dict[str, Any]], Any]
# Under `run`, a model that has used less than this is not even looked at.
_MIN_SECONDS = 0.15
# A program may make a new module for each request.
_MAX_SUMMARISED = 1000


class Runtime:
    """It lives as long as its modules, and so holds none of them alive."""

    def __init__(
        self, root: nn.Module, options: Options, policy: Policy, name: str | None = None
    ) -> None:
        self._root = weakref.ref(root)
        self.context = Context(options, policy, Counts(name or type(root).__name__))
        if policy.verbosity and len(summarised) < _MAX_SUMMARISED:
            summarised.append(self.context.counts)
        # Around each call that enters the model, by any module. The last is outermost.
        self.contexts: list[Callable[[], AbstractContextManager[Any]]] = []
        self.wrappers: list[Wrapper] = []
        # Why a knob has no effect, by the knob's name.
        self.skipped: dict[str, str] = {}
        # Whether a reason for plain torch is said aloud.
        self.warns = False
        self.wants_graphs, self.follows_a_recipe = True, False
        self.python_seconds = 0.0
        self.sites: weakref.WeakValueDictionary[int, Site] = weakref.WeakValueDictionary()
        self._serve(root, "")

    @property
    def root_site(self) -> "Site":
        return self.sites[id(self.root)]

    @property
    def root(self) -> nn.Module:
        root = self._root()
        assert root is not None
        return root

    def adopt(self, replacing: bool = False) -> None:
        """Take the calls of the modules within the root too, unless another runtime does."""
        root = self._root()
        for name, module in root.named_modules() if root is not None else ():
            self.context.names[id(module)] = name
            site = site_of(module)
            if site is None or (replacing and site.runtime is not self):
                self._serve(module, name)

    def _serve(self, module: nn.Module, name: str) -> "Site":
        # A root whose `forward` is not its class's function, as in TorchScript, is met at its call.
        kind: Any = type(module)
        has_own = "forward" in vars(module) or isinstance(module, torch.jit.ScriptModule)
        by_call = not name and (has_own or not isinstance(kind.forward, FunctionType))
        site = self.sites[id(module)] = Site(self, name, "__call__" if by_call else "forward")
        interception.serve(module, site)
        return site

    def wrap(self, module: nn.Module, wrapper: Wrapper) -> None:
        """Around each call of one module's `forward`. The last is outermost."""
        self.sites[id(module)].wrappers.append(wrapper)

    def enter_by(self, methods: Iterable[str]) -> None:
        """These methods of the root count as ways into the model, as each `forward` does."""
        self.root_site.methods.update(methods)
        interception.serve(self.root, self.root_site)

    def is_anothers(self, module: nn.Module) -> bool:
        """Whether the program has given this module settings of its own."""
        site = site_of(module)
        return bool(site and site.runtime is not self and not site.runtime.context.policy.waits)

    def say_fallback(self, reason: str) -> None:
        if self.warns:
            self.context.tell(
                f" ran on plain torch, because {reason}; torchmedic.stats() counts these"
            )

    def all_graphs(self) -> list["Graphs"]:
        return [site.graphs for site in list(self.sites.values()) if site.graphs]

    @property
    def attempts(self) -> int:
        return sum(graphs.attempts for graphs in self.all_graphs())

    def lower_again(self, options: Options, watcher: Any = None) -> None:
        """For a worker that compares ways to run the same traces. Nothing checks the result."""
        self.context.options = options
        for graphs in self.all_graphs():
            for version in graphs.versions:
                version.lower(options, watcher)

    def enter(self, run: Run, args: Any, kwargs: Any) -> Any:
        outer = thread.call
        running = RunningCall(self.context)
        try:
            thread.call = running
            for wrapper in self.wrappers:
                run = _wrapped(wrapper, run)
            if not self.contexts:
                return run(*args, **kwargs)
            with ExitStack() as stack:
                for context in self.contexts:
                    stack.enter_context(context())
                return run(*args, **kwargs)
        finally:
            thread.call = outer
            if outer and running.served:
                outer.served = True


def _wrapped(wrapper: Wrapper, run: Run) -> Run:
    return lambda *args, **kwargs: wrapper(run, args, kwargs)


class Site:
    """Takes the calls of one module."""

    def __init__(self, runtime: Runtime, name: str, entry: str) -> None:
        self.runtime, self.name, self.entry = runtime, name, entry
        self.methods = {entry}
        self.wrappers: list[Wrapper] = []
        self.graphs: Graphs | None = None
        # None until that is looked at.
        self._has_use_for_graphs: bool | None = None

    def __call__(
        self, function: Any, method: str, module: nn.Module, args: Any, kwargs: Any
    ) -> Any:
        running = thread.call
        if running is None or running.context is not self.runtime.context:
            run = functools.partial(self._inside, function, method, module)
            return self.runtime.enter(run, args, kwargs)
        if thread.plain and not self.wrappers:
            return function(module, *args, **kwargs)
        return self._inside(function, method, module, *args, **kwargs)

    def _inside(
        self, function: Any, method: str, module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        if method != self.entry:
            return function(module, *args, **kwargs)
        run: Run = functools.partial(self._forward, function, module)
        for wrapper in self.wrappers:
            run = _wrapped(wrapper, run)
        running = thread.call
        if self.name or thread.plain or running is None or running.is_counted:
            return run(*args, **kwargs)
        running.served, running.reason, running.is_counted = False, None, True
        try:
            output = run(*args, **kwargs)
        finally:
            running.is_counted = False
        counts = self.runtime.context.counts
        if not running.served:
            counts.note_fallback(running.reason or "no part of it has a graph")
        elif running.reason:
            counts.in_parts += 1
        else:
            counts.whole += 1
        return output

    def _forward(self, function: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        running, runtime = thread.call, self.runtime
        if thread.plain or running is None:
            return function(module, *args, **kwargs)
        context = runtime.context
        if not runtime.wants_graphs:
            running.served = running.reason is None
            return run_plain(function, module, *args, **kwargs)
        call = ModuleCall(running, function, module, args, kwargs)
        if context.off:
            return call.plainly(context.off)
        if reason := torch_intervenes():
            runtime.say_fallback(reason)
            return call.plainly(reason)
        if context.policy.waits and torch.is_grad_enabled() and getattr(module, "training", False):
            return call.plainly("it is in training mode, with gradients on")
        if self._has_use_for_graphs is None:
            if context.policy.waits and runtime.python_seconds < _MIN_SECONDS:
                start = perf_counter()
                output = call.plainly("it had not yet used enough time to repay a graph")
                runtime.python_seconds += perf_counter() - start
                return output
            self._prepare(module)
        if self.graphs is None or (thread.by_layer and module._modules):
            if module._modules or not self.name:
                running.fall_back(context.off or "the recipe says so")
            return function(module, *args, **kwargs)
        return self.graphs.call(call, 0.0 if self.name else runtime.python_seconds)

    def _prepare(self, module: nn.Module) -> None:
        """All that makes graphs is imported only now."""
        context = self.runtime.context
        options = context.options
        is_bare = (
            self.name and not module._modules and not module._parameters and not module._buffers
        )
        is_split = not options.hints.get(self.name, {}).get("trace", True)
        if is_bare or is_split or not options.hint(self.name, "rewrite", True):
            self._has_use_for_graphs = False
            return
        try:
            with standard_library_first():
                from torchmedic.kernels.native import library
                from torchmedic.runtime.serving.graphs import Graphs

                library.load()
            if not self.name:
                self.runtime.adopt()
            self.graphs = Graphs(context, self.name, module, self.runtime.is_anothers)
            self._has_use_for_graphs = context.counts.was_looked_at = True
        except Unavailable as error:
            context.off = error.message
            context.tell(f" runs as written: {context.off}")
        except Exception as error:
            context.fail(error)


def site_of(module: nn.Module) -> Site | None:
    site = interception.servers.get(id(module))
    return site if isinstance(site, Site) else None


def runtime_of(model: nn.Module) -> Runtime | None:
    """Of a model's root."""
    site = site_of(model)
    return site.runtime if site and not site.name else None
