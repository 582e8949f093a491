"""What a program does around its models: where it builds and loads them, and what it turns on."""

import functools
import math
import sys
import tracemalloc
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from time import monotonic
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from torchmedic.capture.record import effects
from torchmedic.capture.record.profiler import Profiler
from torchmedic.capture.record.snapshots import fingerprint
from torchmedic.records.recording import Births, Overwritten, Setting, Tool
from torchmedic.runtime.identity import Identity

_hooks = torch.nn.modules.module


def debugging_tools() -> dict[Tool, Any]:
    """Those that are on in this thread. A tool that runs Python gives its functions."""
    is_profiled = torch._C._autograd._profiler_enabled()
    tools: dict[Tool, Any] = {
        "anomaly detection": torch.is_anomaly_enabled(),
        "torch's profiler": is_profiled,
        "tracemalloc": tracemalloc.is_tracing(),
        "a tracing function": sys.gettrace(),
        "a profiling function": not is_profiled and sys.getprofile(),
        "a hook on every module": _hooks._global_forward_hooks or _hooks._global_forward_pre_hooks,
    }
    return {name: tool for name, tool in tools.items() if tool}


class Circumstances:
    def __init__(self, profiler: Profiler) -> None:
        self._profiler = profiler
        # By a module's id: when it was made, and by which stack. A new module takes the place of
        # a dead one that had its id.
        self._births: dict[int, tuple[float, str]] = {}
        # The modules that have had no call since they were made or loaded.
        self._fresh: set[int] = set()
        self._loaded: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._described: set[Identity] = set()
        self._settings: set[Setting] = set()
        self.sets_threads = False

    def start(self) -> None:
        _before(torch, "set_num_threads", self._set_threads)
        _before(nn.Module, "load_state_dict", self._load)
        _before(nn.Module, "double", lambda module: self._note("float64"))
        for owner, name in (nn.Module, "to"), (torch, "set_default_dtype"):
            _before(owner, name, self._convert)
        switches: list[tuple[Any, str, Tool]] = [
            (torch.autograd.set_detect_anomaly, "__init__", "anomaly detection"),
            (torch.autograd.detect_anomaly, "__enter__", "anomaly detection"),
            (torch.autograd.profiler.profile, "_start_trace", "torch's profiler"),
            (tracemalloc, "start", "tracemalloc"),
            (sys, "settrace", "a tracing function"),
            (_hooks, "register_module_forward_hook", "a hook on every module"),
            (_hooks, "register_module_forward_pre_hook", "a hook on every module"),
        ]
        for owner, name, tool in switches:
            _before(owner, name, functools.partial(self._note, tool))

    def note_birth(self, module: nn.Module) -> None:
        with effects.unwatched():
            self._births[id(module)] = monotonic(), self._profiler.stacks.name(sys._getframe())
        self._fresh.add(id(module))

    def fresh_weights(self, model: nn.Module, identity: Identity) -> str:
        """A fingerprint at the first call after `model` was made or loaded. Else empty."""
        if id(model) not in self._fresh:
            return ""
        self._fresh.discard(id(model))
        if identity not in self._described:
            self._described.add(identity)
            known = [(name, self._births.get(id(m))) for name, m in model.named_modules()]
            self._profiler.log(Births(identity.structure, {n: b[1] for n, b in known if b}))
        return fingerprint(model, identity)

    def tools(self) -> list[Tool]:
        tools = debugging_tools()
        for tool in tools.values():
            for function in tool.values() if isinstance(tool, dict) else [tool]:
                if code := getattr(function, "__code__", None):
                    self._profiler.debugging.add(code)
        return list(tools)

    def _note(self, topic: str, /, *args: object, **kwargs: object) -> None:
        setting = Setting(topic, self._profiler.stacks.name(sys._getframe()))
        turns_off = any(value is False or value is None for value in args[:2])
        if not turns_off and setting not in self._settings:
            self._settings.add(setting)
            self._profiler.log(setting)

    def _set_threads(self, count: int) -> None:
        self.sets_threads = True
        self._note("threads")

    def _convert(self, *args: object, **kwargs: object) -> None:
        if any(value is torch.float64 for value in (*args, *kwargs.values())):
            self._note("float64")

    def _load(self, model: nn.Module, state_dict: Mapping[str, Any], *_: Any, **__: Any) -> None:
        """What was drawn at random for a new model is lost, as far as the checkpoint has it."""
        is_new = id(model) in self._fresh and id(model) not in self._loaded
        self._loaded[id(model)] = model
        self._fresh.update(id(module) for module in model.modules())
        if not is_new:
            return
        weights = {name: w.numel() for name, w in model.named_parameters() if not w.is_meta}
        loaded = sum(size for name, size in weights.items() if name in state_dict)
        born = [self._births[id(m)][0] for m in model.modules() if id(m) in self._births]
        # Once another model is begun, what is drawn is no longer for this one.
        first, last = min(born), max(born)
        end = min(
            (when for when, _ in list(self._births.values()) if when > last), default=math.inf
        )
        if loaded and (places := self._profiler.between(first, end)):
            stack = self._profiler.stacks.name(sys._getframe())
            self._profiler.log(Overwritten(first, stack, loaded / sum(weights.values()), places))


def _before(owner: Any, name: str, notice: Callable[..., None]) -> None:
    """Have `notice` see the arguments of each call of a function. It cannot make that fail."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def noticing(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            with suppress(Exception), effects.unwatched():
                notice(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, noticing)
