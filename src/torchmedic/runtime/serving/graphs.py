"""The graphs of one module, and the decision for each of its calls.

A call is served by a graph, or makes one, or runs its Python. In that last case the modules that it
calls are tried in turn, which is the only fall-back.
"""

import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.graph.ir import NoGraph
from torchmedic.graph.trace.objects import Flat
from torchmedic.graph.trace.record import Recording
from torchmedic.runtime.context import MISMATCH, Context, RunningCall, run_plain
from torchmedic.runtime.serving.checks import Mismatch, is_half
from torchmedic.runtime.serving.version import ScoreTooLow, Version

_MAX_KINDS = 32
_MAX_VERSIONS = 8
# Where the user has asked for graphs, so many are made without waiting for the time to repay them.
_FREE_ATTEMPTS = 8
# Roughly what a graph costs: for each module in it, and in calls of the Python.
_SECONDS_PER_MODULE, _CALLS_PER_ATTEMPT = 1e-3, 2.5
# After an attempt that gave no graph, the Python runs for this many times as long before the next.
_BACK_OFF = 50
# The share of a module's time that may go into graphs which stop at a failed check.
_MAX_WASTE, _NEGLIGIBLE_SECONDS = 0.25, 0.05
_TAKES_GRADIENTS = "the program takes gradients through it"

# One graph is made at a time. No call waits for this, so none can hang on it.
_learning = [threading.Lock()]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _learning.__setitem__(0, threading.Lock()))

_UNSERVED: Any = object()


@dataclass
class _Kind:
    """The calls whose arguments differ only in sizes and values."""

    free_attempts: int
    versions: list[Version] = field(default_factory=list)
    # Why the last attempt gave no graph.
    refusal: str | None = None
    may_try_again: bool = True
    # The seconds that the Python has used since the last attempt, and must use before the next.
    credit: float = 0.0
    price: float = 0.0
    last_call: float = 0.0
    used: float = 0.0
    wasted: float = 0.0
    # The numbers among the arguments, by position. Those that have varied are traced as symbols.
    numbers: dict[int, Any] = field(default_factory=dict)
    varying: set[int] = field(default_factory=set)


class Graphs:
    def __init__(
        self, context: Context, name: str, module: nn.Module, excluded: Callable[[nn.Module], bool]
    ) -> None:
        """No graph may contain a module that is `excluded`."""
        self.context, self.name, self._excluded = context, name, excluded
        self.kinds: dict[Any, _Kind] = {}
        self._price = _SECONDS_PER_MODULE * sum(1 for _ in module.modules())
        self._takes_gradients = False
        self.attempts = 0

    @property
    def versions(self) -> list[Version]:
        return [version for kind in list(self.kinds.values()) for version in kind.versions]

    def call(
        self,
        running: RunningCall,
        function: Any,
        module: nn.Module,
        args: Any,
        kwargs: Any,
        credit: float = 0.0,
    ) -> Any:
        """Sets `running.reason` unless a graph gives the answer."""
        start = perf_counter()
        try:
            arguments = Flat((args, kwargs))
            key = (
                function,
                torch.is_grad_enabled(),
                torch.is_inference_mode_enabled(),
                *arguments.key,
            )
            kind: _Kind | None = self.kinds.get(key) or self._add_kind(key, credit)
            if key[1] and (self._takes_gradients or any(map(_is_a_variable, arguments.leaves))):
                running.reason = running.reason or _TAKES_GRADIENTS
                kind = None
            elif kind:
                version, results = self._find(kind, arguments)
                if results is not None and not (
                    self.context.policy.rechecks and version.is_due(arguments.leaves)
                ):
                    running.served = True
                    kind.used += perf_counter() - start
                    return version.trace.finish(arguments.objects, results)
        except NoGraph as objection:
            self._say_why(objection)
            running.reason = running.reason or objection.reason
            return function(module, *args, **kwargs)
        except Exception as error:
            self._fail(running, error)
            kind = None
        if kind is None:
            return run_plain(function, module, *args, **kwargs)
        if results is not None:
            return self._check_again(
                running, kind, version, results, start, function, module, arguments
            )
        if self._may_learn(kind) and _learning[0].acquire(blocking=False):
            try:
                return self._learn(running, kind, function, module, arguments)
            finally:
                _learning[0].release()
        return self._run_python(running, kind, function, module, args, kwargs)

    def _add_kind(self, key: Any, credit: float) -> _Kind:
        if len(self.kinds) >= _MAX_KINDS:
            raise NoGraph("its arguments keep changing their form")
        free = 0 if self.context.policy.waits else _FREE_ATTEMPTS
        return self.kinds.setdefault(key, _Kind(free, credit=credit, price=self._price))

    def _find(self, kind: _Kind, arguments: Flat) -> tuple[Any, list[Any] | None]:
        for version in kind.versions:
            if not version.python_is_unchanged():
                continue
            if version.options is not self.context.options or not version.lowered.weights.hold():
                self._drop(kind, version)
                self.context.has_new_weights = True
                continue
            start = perf_counter()
            if (results := version.run(arguments.leaves, self.context.seconds)) is not None:
                if version is not kind.versions[0]:
                    kind.versions = sorted(kind.versions, key=lambda each: each is not version)
                return version, results
            kind.wasted += perf_counter() - start
            if kind.wasted > max(_NEGLIGIBLE_SECONDS, _MAX_WASTE * kind.used):
                kind.versions = []
                self._refuse(kind, NoGraph("its branches differ from call to call"), kind.wasted)
                kind.wasted = 0.0
                break
        return None, None

    def _drop(self, kind: _Kind, version: Version) -> None:
        kind.versions = [each for each in kind.versions if each is not version]

    def _may_learn(self, kind: _Kind) -> bool:
        if sys.getprofile() is not None:  # Watching a call would end the program's own profiler.
            return False
        return (
            kind.free_attempts > 0
            or kind.credit >= kind.price + _CALLS_PER_ATTEMPT * kind.last_call > 0 < kind.last_call
        )

    def _run_python(
        self,
        running: RunningCall,
        kind: _Kind,
        function: Any,
        module: nn.Module,
        args: Any,
        kwargs: Any,
    ) -> Any:
        reason = kind.refusal or ("it keeps changing" if self.attempts >= _FREE_ATTEMPTS else None)
        running.reason = (
            running.reason or reason or "it had not yet used enough time to repay a graph"
        )
        start = perf_counter()
        output = (
            function(module, *args, **kwargs)
            if reason
            else run_plain(function, module, *args, **kwargs)
        )
        kind.last_call = perf_counter() - start
        kind.credit += kind.last_call
        kind.used += kind.last_call
        return output

    def _learn(
        self, running: RunningCall, kind: _Kind, function: Any, module: nn.Module, arguments: Flat
    ) -> Any:
        args, kwargs = arguments.objects[0]
        start, problem = perf_counter(), None
        try:
            recording = Recording(function, module, arguments)
            run = recording.watch()
        except (NoGraph, Exception) as error:
            problem, run = error, lambda function, /, *args, **kwargs: function(*args, **kwargs)
        output = run_plain(run, function, module, *args, **kwargs)
        self.attempts += 1
        kind.free_attempts, kind.credit, kind.used = (
            kind.free_attempts - 1,
            0.0,
            kind.used + perf_counter() - start,
        )
        try:
            if problem:
                raise problem
            version, results = self._make_version(kind, recording, output)
        except Mismatch as mismatch:
            self._refuse_mismatch(kind, mismatch, perf_counter() - start)
        except NoGraph as objection:
            self._refuse(kind, objection, perf_counter() - start)
        except Exception as error:
            self._fail(running, error)
        else:
            kind.versions = [version, *kind.versions[: _MAX_VERSIONS - 1]]
            kind.refusal, kind.price = None, max(kind.price, perf_counter() - start)
            running.served = True
            self._announce(version)
            return version.trace.finish(arguments.objects, results)
        running.reason = running.reason or kind.refusal
        return output

    def _make_version(
        self, kind: _Kind, recording: Recording, output: Any
    ) -> tuple[Version, list[Any]]:
        context, leaves = self.context, recording.arguments.leaves
        for position, leaf in enumerate(leaves):
            if not isinstance(leaf, Tensor) and kind.numbers.setdefault(position, leaf) != leaf:
                kind.varying.add(position)
        trace = run_plain(recording.trace, self._place_of, kind.varying)
        version = Version(trace, context, self._note_backward)
        if context.on_new_weights and context.has_new_weights:
            context.has_new_weights = False
            context.on_new_weights()
        while True:
            if (results := version.run(leaves)) is None:
                raise NoGraph("the executor does not take one of its operators")
            try:
                version.check(recording, results, output)
            except ScoreTooLow:
                version.lower(context.options)
                continue
            if version.options == context.options:
                version.options = context.options
                context.counts.checked += 1
                return version, results
            del results
            version.lower(context.options)

    def _check_again(
        self,
        running: RunningCall,
        kind: _Kind,
        version: Version,
        results: list[Any],
        start: float,
        function: Any,
        module: nn.Module,
        arguments: Flat,
    ) -> Any:
        graph_seconds, (args, kwargs) = perf_counter() - start, arguments.objects[0]
        recording = Recording(function, module, arguments)
        start = perf_counter()
        output = run_plain(function, module, *args, **kwargs)
        python_seconds = perf_counter() - start
        try:
            self.context.counts.checked += 1
            if not version.lowered.weights.hold(thorough=True):
                raise ScoreTooLow
            version.check(recording, results, output)
            if version.is_too_slow(graph_seconds, python_seconds) and not _is_more_than_speed(
                version
            ):
                raise NoGraph("its graph is no faster than its Python")
            running.served = True
            return version.trace.finish(arguments.objects, results)
        except ScoreTooLow:
            running.reason = running.reason or "its graph had to be made again"
        except Mismatch as mismatch:
            self._refuse_mismatch(kind, mismatch, kind.price)
        except NoGraph as objection:
            self._refuse(kind, objection, kind.price)
        except Exception as error:
            self._fail(running, error)
        self._drop(kind, version)
        running.reason = running.reason or kind.refusal
        return output

    def _place_of(self, module: nn.Module | None) -> str:
        name = self.name if module is None else self.context.names.get(id(module), self.name)
        is_split = not self.context.options.hints.get(name, {}).get("trace", True)
        if module is not None and (is_split or self._excluded(module)):
            raise NoGraph(f"{name} has settings of its own")
        return name

    def _note_backward(self) -> None:
        self._takes_gradients = True

    def _refuse(self, kind: _Kind, objection: NoGraph, seconds: float) -> None:
        kind.refusal, kind.credit = objection.reason, 0.0
        kind.price = max(2 * kind.price, _BACK_OFF * seconds)
        is_retried = objection.may_pass and kind.may_try_again
        kind.free_attempts, kind.may_try_again = int(is_retried), False
        self._say_why(objection)

    def _refuse_mismatch(self, kind: _Kind, mismatch: Mismatch, seconds: float) -> None:
        self._refuse(kind, NoGraph(MISMATCH), seconds)
        kind.price = float("inf")
        if not self.context.has_mismatched:
            self.context.has_mismatched = True
            part = self.name or "the model"
            self.context.tell(f": the graph of {part} gave {mismatch}, so its own Python runs")

    def _say_why(self, objection: NoGraph) -> None:
        where = f" ({objection.line})" if objection.line else ""
        self.context.tell(f"{self._part} has no graph: {objection.reason}{where}", "verbose")

    @property
    def _part(self) -> str:
        return f".{self.name}" if self.name else ""

    def _announce(self, version: Version) -> None:
        context = self.context
        how = "has parts that run as graphs" if self.name else "runs as a graph"
        precision = f" in {context.options.precision}" if context.options.precision else ""
        context.tell(
            f" {how}{precision}, checked against its own call",
            "normal" if not context.counts.whole + context.counts.in_parts else "verbose",
        )
        if is_half(version.trace):
            context.tell(
                " is computed more exactly than torch does in 16 bits, "
                "so a generated text may part at a near tie",
                "note",
            )

    def _fail(self, running: RunningCall, error: BaseException) -> None:
        """Whatever goes wrong in torchmedic, the program runs on."""
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        is_first, self.context.off = self.context.off is None, f"torchmedic failed ({cause})"
        running.reason = self.context.off
        if is_first:
            self.context.fault = error
            self.context.tell(f" runs as written from here on: {self.context.off}")


def _is_a_variable(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.requires_grad and leaf.is_leaf


def _is_more_than_speed(version: Version) -> bool:
    return bool(version.options.tile_rows or version.options.dtype)
