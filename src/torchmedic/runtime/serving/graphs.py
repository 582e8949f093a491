"""The graphs of one module, and the decision for each of its calls.

A call is served by a graph, or makes one, or runs its Python. In that last case the modules that it
calls are tried in turn, which is the only fall-back.
"""

import math
import os
import sys
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.core.heap import trim_heap
from torchmedic.graph.ir import NoGraph
from torchmedic.graph.trace.objects import Flat, TooLarge
from torchmedic.graph.trace.record import Recording
from torchmedic.kernels.native import executor
from torchmedic.runtime.context import MISMATCH, TOO_SLOW, Context, ModuleCall, run_plain, thread
from torchmedic.runtime.serving.checks import Mismatch, is_half
from torchmedic.runtime.serving.kinds import BACK_OFF, FREE_ATTEMPTS, Kind
from torchmedic.runtime.serving.version import Version

_MAX_KINDS = 32
# Arguments of more parts than this are costly to look at, in each module that gets them.
_MANY_PARTS = 256
# Roughly what a graph costs: at least, and for each module in it.
_LEAST_SECONDS, _SECONDS_PER_MODULE = 4e-3, 1e-3
# Where both the Python and the graph make a call this long, each first frees the other's memory.
_LARGE_CALL_SECONDS = 0.02
_CHANGED = "it changed while its graph was checked"

# One graph is made at a time, by the thread that is here. No call waits, so none can hang.
_learner: dict[None, int] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_learner.clear)


class Graphs:
    def __init__(
        self, context: Context, name: str, module: nn.Module, excluded: Callable[[nn.Module], bool]
    ) -> None:
        """No graph may contain a module that is `excluded`."""
        self.context, self.name, self._excluded = context, name, excluded
        self.kinds: dict[Any, Kind] = {}
        self.attempts = 0
        self._price = _LEAST_SECONDS + _SECONDS_PER_MODULE * sum(1 for _ in module.modules())
        self._had_backward = threading.Event()
        # The seconds that the Python must use before large arguments are looked at again, and why.
        self._rest, self._why_rest = 0.0, ""

    @property
    def versions(self) -> list[Version]:
        return [version for kind in list(self.kinds.values()) for version in kind.versions]

    def call(self, call: ModuleCall, credit: float) -> Any:
        """`credit` is the time that the module has used before it was looked at."""
        start, kind, found, reason = perf_counter(), None, None, None
        if self._rest > 0:
            output = call.in_parts(self._why_rest)
            self._rest -= perf_counter() - start
            return output
        is_large = False
        try:
            arguments = Flat((call.args, call.kwargs))
            is_large = len(arguments.key) > _MANY_PARTS
            kind = self._kind_of(call, arguments, credit)
            found = kind and self._find(kind, arguments)
            if kind and found:
                version, results = found
                if not (self.context.policy.rechecks and version.is_due(arguments.leaves)):
                    call.running.served = True
                    kind.used += perf_counter() - start
                    if thread.listener:
                        thread.listener(call, kind, version, arguments, results)
                    return version.trace.finish(arguments.objects, results)
        except NoGraph as objection:
            self._say_why(objection)
            reason, is_large = objection.reason, is_large or isinstance(objection, TooLarge)
        except Exception as error:
            reason = self.context.fail(error)
        why = reason or (kind.refusal if kind and not kind.may_learn else None)
        if is_large and why and not self.versions:
            self._rest, self._why_rest = BACK_OFF * (perf_counter() - start), why
        if reason:
            return call.in_parts(reason)
        if kind is None:
            return call.plainly("the program takes gradients through it")
        if found:
            return self._check_again(call, kind, arguments, found, perf_counter() - start)
        # Watching a call would end the program's own profiler.
        if kind.may_learn and sys.getprofile() is None and _becomes_the_learner():
            try:
                return self._learn(call, kind, arguments)
            finally:
                _learner.clear()
        return self._run_python(call, kind)

    def _kind_of(self, call: ModuleCall, arguments: Flat, credit: float) -> Kind | None:
        """None for a call whose gradients will be taken."""
        has_grad = torch.is_grad_enabled()
        if has_grad and (self._had_backward.is_set() or any(map(_is_a_variable, arguments.leaves))):
            return None
        key = call.function, has_grad, torch.is_inference_mode_enabled(), *arguments.key
        if kind := self.kinds.get(key):
            return kind
        if len(self.kinds) >= _MAX_KINDS:
            raise NoGraph("its arguments keep changing their form")
        free = 0 if self.context.policy.waits else FREE_ATTEMPTS
        return self.kinds.setdefault(key, Kind(free, credit, self._price))

    def _find(self, kind: Kind, arguments: Flat) -> tuple[Version, list[Any]] | None:
        versions = kind.versions
        for version in versions:
            trace = version.trace
            if (
                arguments.among(trace.held) != trace.held_arguments
                or not version.python_is_unchanged()
            ):
                continue
            if version.options is not self.context.options or not version.lowered.weights.hold():
                kind.drop(version)
                continue
            start = perf_counter()
            if (results := version.run(arguments.leaves, self.context.seconds)) is not None:
                if version is not versions[0]:
                    kind.put_first(version)
                return version, results
            kind.wasted += perf_counter() - start
            if kind.is_wasteful:
                self._refuse(kind, NoGraph("its branches differ from call to call"), kind.wasted)
                kind.versions, kind.wasted = [], 0.0
                break
        return None

    def _run_python(self, call: ModuleCall, kind: Kind) -> Any:
        start = perf_counter()
        if kind.refusal == TOO_SLOW:  # Its parts would run on the same kernels.
            output = call.plainly(TOO_SLOW)
        elif kind.refusal or self.attempts >= FREE_ATTEMPTS:
            output = call.in_parts(kind.refusal or "it keeps changing")
        else:
            output = call.plainly("it had not yet used enough time to repay a graph")
        kind.note_python(perf_counter() - start)
        return output

    def _learn(self, call: ModuleCall, kind: Kind, arguments: Flat) -> Any:
        start, recording = perf_counter(), None
        self.attempts += 1
        try:
            recording = Recording(call.function, call.module, arguments)
            recording.start_watching()
        except (NoGraph, Exception) as problem:
            self._give_up(kind, problem, perf_counter() - start)
            recording = None
        if recording is None:
            return self._run_python(call, kind)
        output = run_plain(recording.run, *call.args, **call.kwargs)
        kind.note_attempt(arguments.leaves)
        kind.used += perf_counter() - start
        try:
            # The weights need one look in a call, however many of its parts get graphs.
            if self.context.on_new_weights and not call.running.served:
                self.context.on_new_weights()
            version, results = self._make_version(kind, recording, output)
            kind.put_first(version)
            kind.refusal, kind.price = None, max(kind.price, perf_counter() - start)
            output = version.trace.finish(arguments.objects, results)
        except (NoGraph, Exception) as problem:
            call.running.fall_back(self._give_up(kind, problem, perf_counter() - start))
            return output
        call.running.served = True
        self._announce(version)
        return output

    def _make_version(
        self, kind: Kind, recording: Recording, output: Any
    ) -> tuple[Version, list[Any]]:
        """The exact graph is checked first, then the lossy one, and the exact if that fails."""
        context = self.context
        trace = run_plain(recording.trace, self._place_of, kind.varying)
        trim = trim_heap if kind.used > _LARGE_CALL_SECONDS else lambda: None
        trim()
        version = Version(trace, context, self._had_backward.set)
        while True:
            trim()
            if (results := version.run(recording.arguments.leaves)) is None:
                raise NoGraph("the executor does not take one of its operators")
            _check(version, recording, results, output)
            if version.options == context.options:
                version.options = context.options
                context.counts.checked += 1
                return version, results
            del results
            version.lower(context.options)

    def _check_again(
        self,
        call: ModuleCall,
        kind: Kind,
        arguments: Flat,
        found: tuple[Version, list[Any]],
        graph_seconds: float,
    ) -> Any:
        version, results = found
        recording = Recording(call.function, call.module, arguments)
        if graph_seconds > _LARGE_CALL_SECONDS:
            executor.spare_workspaces.clear()
        start = perf_counter()
        output = run_plain(call.function, call.module, *call.args, **call.kwargs)
        python_seconds, reason = perf_counter() - start, "its graph had to be made again"
        try:
            if graph_seconds > _LARGE_CALL_SECONDS:
                trim_heap()
            self.context.counts.checked += 1
            if version.lowered.weights.hold(thorough=True):
                _check(version, recording, results, output)
                is_for_speed = not (version.options.tile_rows or version.options.dtype)
                if is_for_speed and version.is_too_slow(graph_seconds, python_seconds):
                    raise NoGraph(TOO_SLOW)
                if version.options is self.context.options:
                    call.running.served = True
                    return version.trace.finish(arguments.objects, results)
        except (NoGraph, Exception) as problem:
            reason = self._give_up(kind, problem, kind.price)
        kind.drop(version)
        call.running.fall_back(reason)
        return output

    def _place_of(self, module: nn.Module | None) -> str:
        name = self.name if module is None else self.context.names.get(id(module), self.name)
        is_split = not self.context.options.hints.get(name, {}).get("trace", True)
        if module is not None and (is_split or self._excluded(module)):
            raise NoGraph(f"{name} has settings of its own")
        return name

    def _give_up(self, kind: Kind, problem: BaseException, seconds: float) -> str:
        """Returns the reason."""
        if isinstance(problem, NoGraph):
            return self._refuse(kind, problem, seconds)
        if not isinstance(problem, Mismatch):
            return self.context.fail(problem)
        if not self.context.has_mismatched:
            self.context.has_mismatched = True
            part = self.name or "the model"
            self.context.tell(f": the graph of {part} gave {problem}, so its own Python runs")
        return self._refuse(kind, NoGraph(MISMATCH), math.inf)

    def _refuse(self, kind: Kind, objection: NoGraph, seconds: float) -> str:
        objection.__traceback__ = None  # Its frames hold both it and the model.
        kind.refuse(objection, seconds)
        self._say_why(objection)
        return objection.reason

    def _say_why(self, objection: NoGraph) -> None:
        part = f".{self.name}" if self.name else ""
        where = f" ({objection.line})" if objection.line else ""
        self.context.tell(f"{part} has no graph: {objection.reason}{where}", "verbose")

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


def _becomes_the_learner() -> bool:
    """Unlike a lock, the place is taken again by a thread that an interrupt has left in it."""
    return _learner.setdefault(None, threading.get_ident()) == threading.get_ident()


def _check(version: Version, recording: Recording, results: list[Any], output: Any) -> None:
    try:
        version.check(recording, results, output)
    except Mismatch:
        if version.python_is_unchanged() and version.lowered.weights.hold():
            raise
        raise NoGraph(_CHANGED, may_pass=True) from None


def _is_a_variable(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.requires_grad and leaf.is_leaf
