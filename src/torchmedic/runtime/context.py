"""What all the graphs of one model share, and what the running call knows."""

import os
import threading
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from torchmedic.calls.signals import raise_if_signalled
from torchmedic.core.bootstrap import say
from torchmedic.graph.options import Options
from torchmedic.runtime.stats import Counts, warn

MISMATCH = "its graph did not match its Python"
TOO_SLOW = "its graph is no faster than its Python"
_LEVELS = {
    None: ("warning", "note"),
    "quiet": ("warning",),
    "normal": ("warning", "note", "normal"),
    "verbose": ("warning", "note", "normal", "verbose"),
}


@dataclass(frozen=True)
class Policy:
    """When graphs are made, kept and spoken of."""

    # Whether a model must first have used enough time to repay the set-up.
    waits: bool = False
    # Whether later calls are checked and timed too. A worker does that by itself.
    rechecks: bool = True
    # "quiet", "normal" or "verbose" under `run`. Otherwise None, and problems are Python warnings.
    verbosity: str | None = None
    metric: str | None = None
    min_score: float | None = None


@dataclass
class Context:
    options: Options
    policy: Policy
    counts: Counts
    # By id. A module that is called and is not here counts as part of the one that called it.
    names: dict[int, str] = field(default_factory=dict)
    # Packed weights and folded constants, for as long as some graph uses them.
    shared: "weakref.WeakValueDictionary[Hashable, Any]" = field(
        default_factory=weakref.WeakValueDictionary
    )
    # Why there are no graphs at all, such as a fault of ours.
    off: str | None = None
    # Called before a graph is made, whose weights may be new. It may change `options`.
    on_new_weights: Callable[[], None] | None = None
    # Seconds by node, while a profile is being made.
    seconds: Any = None
    has_mismatched: bool = False
    fault: BaseException | None = None
    _said: set[str] = field(default_factory=set)

    def tell(self, message: str, level: str = "warning") -> None:
        """Once each. `level` is "warning", "note", "normal" or "verbose"."""
        verbosity = self.policy.verbosity
        if level in _LEVELS[verbosity] and message not in self._said:
            self._said.add(message)
            (warn if verbosity is None else say)(f"{self.counts.name}{message}")

    def fail(self, error: BaseException) -> str:
        """Whatever goes wrong in torchmedic, the program runs on. Returns why it has no graphs."""
        raise_if_signalled(error)
        if self.off is None:
            cause = str(error).partition("\n")[0]
            self.off = f"torchmedic failed ({type(error).__name__}: {cause})"
            # As text, since the frames would keep the model alive.
            self.fault = RuntimeError("".join(traceback.format_exception(error)))
            self.tell(f" runs as written from here on: {self.off}")
        return self.off


@dataclass
class RunningCall:
    context: Context
    # Whether a graph has served some part of it, and the first reason why Python ran.
    served: bool = False
    reason: str | None = None
    # Whether a call of the root is under way, which is counted as it ends.
    is_counted: bool = False

    def fall_back(self, reason: str) -> None:
        self.reason = self.reason or reason


class ModuleCall(NamedTuple):
    """A call of one module's `forward`, and the two ways to run its Python."""

    running: RunningCall
    function: Callable[..., Any]
    module: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def in_parts(self, reason: str) -> Any:
        """The modules that it calls may have graphs."""
        self.running.fall_back(reason)
        return self.function(self.module, *self.args, **self.kwargs)

    def plainly(self, reason: str) -> Any:
        return run_plain(self.in_parts, reason)


class _Thread(threading.local):
    call: RunningCall | None = None
    # Whether the Python must run as written all the way down, as it does for a reference.
    plain = False
    # Whether only single layers get graphs.
    by_layer = False
    # Is told of each call that a graph serves unchecked, with what `Replay` takes.
    listener: Callable[..., None] | None = None


thread = _Thread()


def _forget_the_parents_call() -> None:
    thread.call, thread.plain, thread.listener = None, False, None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents_call)


def run_plain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    before = thread.plain
    try:
        thread.plain = True
        return function(*args, **kwargs)
    finally:
        thread.plain = before


@contextmanager
def layer_by_layer() -> Iterator[None]:
    """For a check that stands between the layers. Each still runs in the executor."""
    before, thread.by_layer = thread.by_layer, True
    try:
        yield
    finally:
        thread.by_layer = before


_C: Any = torch._C


def torch_intervenes() -> str | None:
    """Why torch's own operators must run: something acts on them, or looks at them."""
    if _C._is_any_autocast_enabled() and torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    if _C._is_tracing() or _C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "torch is tracing or transforming the model"
    if (
        _C._len_torch_function_stack()
        or _C._len_torch_dispatch_stack()
        or torch.compiler.is_compiling()
    ):
        return "a mode is watching torch's operators"
    if _C._autograd._profiler_enabled():
        return "torch's profiler is on"
    if torch.is_grad_enabled() and (
        _C._autograd._top_saved_tensors_default_hooks(True) or torch.is_anomaly_enabled()
    ):
        return "autograd has hooks"
    return None
