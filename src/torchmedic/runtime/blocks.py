"""Runs a module as a rewritten graph while its trace's guards hold, and otherwise as written."""

import functools
import inspect
import itertools
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.runtime.entry import Run
from torchmedic.runtime.finite import is_finite
from torchmedic.runtime.guards import Guards
from torchmedic.runtime.layers import LAYERS
from torchmedic.runtime.layout_leaks import leak_in_graph
from torchmedic.runtime.native.rms_norms import may_be_rms_norm
from torchmedic.runtime.overrides import is_plain, need_gradients, torch_intervenes
from torchmedic.runtime.plan import Plan
from torchmedic.runtime.structure import is_builtin
from torchmedic.runtime.tracing.graph import Trace
from torchmedic.runtime.tracing.standins import Untraceable, is_constant
from torchmedic.runtime.tracing.tracer import TENSOR, Tracer

# A block whose arguments or attributes keep changing runs as written after this many traces.
_MAX_TRACES = 8
_trace_lock = threading.RLock()

# The keywords of a call, and for each argument TENSOR or a constant with its type.
Signature = tuple[tuple[str, ...], tuple[Any, ...]]
_ONE_TENSOR: Signature = ((), (TENSOR,))


@dataclass(frozen=True)
class _Version:
    """What to run for calls of one signature while `guards` hold. None is the Python itself."""

    signature: Signature
    guards: Guards
    function: Run | None = None
    needs_finite_inputs: bool = False
    # Whether the trace showed that the Python could notice the channels-last layout.
    leaks_layout: bool = False


class TraceSummary:
    """What the traces that are made in advance have found."""

    def __init__(self) -> None:
        # The number of places that each knob's graph pass changed.
        self.changes: Counter[str] = Counter()
        # The modules that are part of some trace, and whether that trace was worth running.
        self.traced: dict[nn.Module, bool] = {}


class Block:
    """The forward of a module that has other modules in it."""

    def __init__(self, plan: Plan, module: nn.Module, as_written: Run) -> None:
        self.plan, self.module, self.as_written = plan, module, as_written
        self.versions: list[_Version] = []

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        signature, inputs = _split(args, kwargs)
        if signature is None or torch_intervenes(self.plan.entry.calls):
            return self.as_written(*args, **kwargs)
        version = self._find(signature)
        if version and version.leaks_layout:
            return self.plan.entry.run_on_contiguous(self.as_written, *args, **kwargs)
        if version is None or version.function is None or need_gradients(version.guards.tensors):
            return self.as_written(*args, **kwargs)
        if version.needs_finite_inputs and not all(map(is_finite, inputs)):
            return self.as_written(*args, **kwargs)
        return version.function(*inputs)

    def _find(self, signature: Signature) -> _Version | None:
        for version in self.versions:
            if version.signature == signature and version.guards.hold():
                return version
        if len(self.versions) >= _MAX_TRACES:
            return None
        return self.trace(signature, TraceSummary())

    def trace(self, signature: Signature, summary: TraceSummary) -> _Version:
        with _trace_lock, torch.inference_mode(False), torch.no_grad():
            trace, problem = _try_trace(self.plan, self.module, signature)
            if problem is None:
                version = self._rewrite(trace, signature, summary)
            elif _is_sequence(self.module) and signature == _ONE_TENSOR:
                version = self._split_sequence(summary)
            else:
                version = _Version(signature, trace.guards, leaks_layout=trace.leaks_layout)
            if problem and self.module in self.plan.names:
                self.plan.unfused[self.plan.names[self.module]] = problem
            self.versions.append(version)
        return version

    def _rewrite(self, trace: Trace, signature: Signature, summary: TraceSummary) -> _Version:
        plan = self.plan
        changes = {knob: graph_pass(plan, trace) for knob, graph_pass in plan.graph_passes.items()}
        changed = any(changes.values())
        summary.changes.update(changes)
        for module in trace.modules:
            summary.traced[module] = changed or summary.traced.get(module, False)
        function = trace.compile() if changed else None
        return _Version(signature, trace.guards, function, trace.needs_finite_inputs)

    def _split_sequence(self, summary: TraceSummary) -> _Version:
        """A Sequential with a hooked or untraceable child: rewrite the stretches around that."""

        def is_traceable(child: nn.Module) -> bool:
            return _try_trace(self.plan, nn.Sequential(child), _ONE_TENSOR)[1] is None

        guards = Guards()
        guards.attribute(guards.type_of(self.module), "forward")
        children = guards.item(vars(self.module), "_modules")
        guards.contents(children)
        steps: list[Run] = []
        for traceable, group in itertools.groupby(children.values(), is_traceable):
            stretch = nn.Sequential(*group)
            if traceable and 1 < len(stretch) < len(children):
                block = Block(self.plan, stretch, stretch.forward)
                steps.append(
                    block if block.trace(_ONE_TENSOR, summary).function else stretch.forward
                )
            else:
                steps += stretch
        if not any(isinstance(step, Block) for step in steps):
            return _Version(_ONE_TENSOR, guards)
        return _Version(_ONE_TENSOR, guards, functools.partial(_run_steps, steps))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"versions": []}


def _run_steps(steps: list[Run], x: Any) -> Any:
    for step in steps:
        x = step(x)
    return x


def _is_sequence(module: nn.Module) -> bool:
    kind: Any = type(module)
    return kind.forward is nn.Sequential.forward and kind.__iter__ is nn.Sequential.__iter__


def _split(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Signature | None, list[Tensor]]:
    """A call's signature and its tensors. There is none if a graph cannot take the arguments."""
    kinds, inputs = [], []
    for value in (*args, *kwargs.values()):
        if is_plain(value) and not value.is_nested:
            kinds.append(TENSOR)
            inputs.append(value)
        elif is_constant(value):
            kinds.append((type(value), value))
        else:
            return None, []
    return (tuple(kwargs), tuple(kinds)), inputs


def _try_trace(plan: Plan, module: nn.Module, signature: Signature) -> tuple[Trace, str | None]:
    keywords, kinds = signature
    values = [kind if kind is TENSOR else kind[1] for kind in kinds]
    count = len(values) - len(keywords)
    tracer = Tracer(plan.names, plan.is_exempt)
    try:
        tracer.run(module, tuple(values[:count]), dict(zip(keywords, values[count:], strict=True)))
    except Untraceable as error:
        return tracer.trace, str(error)
    leak = leak_in_graph(tracer.trace) if plan.hides_layout else None
    tracer.trace.leaks_layout = leak is not None
    return tracer.trace, leak


def _likely_signature(module: nn.Module) -> Signature:
    """A tensor for each argument that has no default."""
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return (), (TENSOR,) * max(1, sum(p.default is p.empty for p in positional))


def make_block(
    plan: Plan, module: nn.Module, as_written: Run, summary: TraceSummary
) -> Block | None:
    """A block for `module`, if a graph pass may gain something there. Parents must come first.

    The largest parts that can be traced are traced now. A module within such a part is traced only
    if it is ever called: by the user, or because the part around it has fallen back.
    """
    name = plan.names[module]
    has_layers = any(isinstance(inner, LAYERS) for inner in module.modules() if inner is not module)
    has_norm = "kernels" in plan.graph_passes and may_be_rms_norm(module)
    if not (has_layers or has_norm) or is_builtin(module) or module in plan.inside_builtin:
        return None
    if plan.left_alone(name) or not plan.hint(name, "trace", True):
        plan.unfused[name] = "the recipe says so"
        return None
    block = Block(plan, module, as_written)
    if module in summary.traced:
        return block if summary.traced[module] else None
    version = block.trace(_likely_signature(module), summary)
    return block if version.function or version.leaks_layout else None
