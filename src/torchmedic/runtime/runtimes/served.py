"""Decides for each call whether the runtime may serve it."""

import copy
import inspect
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.calls.layout import OutputLayout, is_channels_last, is_ordinary
from torchmedic.core.errors import Unavailable
from torchmedic.graph.guards import Guards
from torchmedic.graph.ir import NoGraph
from torchmedic.graph.trace.allowed import is_immutable
from torchmedic.graph.trace.state import State
from torchmedic.graph.weights import Source, WeightGuards
from torchmedic.records.run import Variant
from torchmedic.runtime.context import thread, torch_intervenes
from torchmedic.runtime.copying import trial_copy
from torchmedic.runtime.model import Run, Runtime
from torchmedic.runtime.runtimes.builders import Declined, InductorBuilder, OnnxBuilder, Runner
from torchmedic.runtime.runtimes.conditions import INDEX
from torchmedic.runtime.runtimes.flat import Flat
from torchmedic.runtime.runtimes.trial import run_trial
from torchmedic.runtime.structure import dtype_name, float_dtype, positional_parameters
from torchmedic.runtime.verified import VerifiedInputs

# Each new set of keywords or attributes costs an export, so there is a limit to them.
_MAX_BUILDS = 6
_OUTSIDE = "its inputs are not those that the recipe verified"
_build_lock = threading.RLock()

Keywords = dict[str, tuple[type, Any]]


@dataclass
class _Version:
    """The runtime for calls with these keywords while `guards` hold, or why there is none."""

    keywords: Keywords
    guards: Guards | None = None
    weights: WeightGuards | None = None
    runner: Runner | None = None
    table_sizes: dict[int, int] = field(default_factory=dict)
    problem: str = ""

    def holds(self) -> bool:
        return all(guards is None or guards.hold() for guards in (self.guards, self.weights))


class Served:
    """Stands around a model's forward, which gets only the calls that the runtime cannot take."""

    def __init__(
        self, model: Runtime, runtime: str, inputs: VerifiedInputs, layout: OutputLayout
    ) -> None:
        self.model, self.runtime, self.inputs, self.layout = model, runtime, inputs, layout
        root = model.root
        self.parameters = positional_parameters(root)
        unnamed = iter(range(len(inputs.specs)))
        self.names = [spec.name or self._name(next(unnamed)) for spec in inputs.specs]
        self.defaults = _defaults(root)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._process = os.getpid()
        self._builder: InductorBuilder | OnnxBuilder | None = None
        self._versions: list[_Version] = []

    def _name(self, position: int) -> str:
        return self.parameters[position] if position < len(self.parameters) else str(position)

    def prepare(self) -> None:
        """Build for the verified call. Raises `Unavailable` if that cannot be done."""
        if problem := self._build({}).problem:
            raise Unavailable(problem)

    def __call__(self, run: Run, args: Any, kwargs: Any) -> Any:
        running = thread.call
        assert running
        try:
            if reason := torch_intervenes():
                raise Declined(reason)
            output = self._serve(args, kwargs)
        except Declined as declined:
            running.reason = str(declined)
            if running.reason != _OUTSIDE:  # The warning about unverified inputs says that one.
                self.model.say_fallback(running.reason)
            return run(*args, **kwargs)
        running.served = True
        return self.layout.restore(output, (args, kwargs), (), is_root=True)

    def _serve(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given = {self._name(position): value for position, value in enumerate(args)} | kwargs
        if len(given) != len(args) + len(kwargs):
            raise Declined("an argument is given twice")
        inputs: list[Any] = [given.pop(name, None) for name in self.names]
        if not all(map(_is_dense, inputs)) or not self.inputs.admit(inputs):
            raise Declined(_OUTSIDE)
        if not all(map(is_immutable, given.values())):
            raise Declined(_OUTSIDE)
        keywords = {name: (type(value), value) for name, value in given.items()}
        version = self._find({k: v for k, v in keywords.items() if self.defaults.get(k) != v})
        if version.runner is None:
            raise Declined(version.problem)
        self._check_values(inputs, version)
        return version.runner(inputs)

    def _check_values(self, inputs: list[Tensor], version: _Version) -> None:
        for name, x in zip(self.names, inputs, strict=True):
            # A runtime's ReLU or max pool may lose a NaN. Additive masks are full of infinities.
            if not x.isfinite().all() and ("mask" not in name or x.isnan().any()):
                raise Declined("an input holds NaN or infinity")
        for index, size in version.table_sizes.items():
            low, high = torch.aminmax(inputs[index])
            if low < 0 or high >= size:
                raise Declined(INDEX)

    def _find(self, keywords: Keywords) -> _Version:
        if self._process != os.getpid():
            # A runtime's threads do not survive a fork.
            self._start_afresh()
        if version := self._known(keywords):
            return version
        with _build_lock:
            # Another thread may have built it meanwhile.
            if version := self._known(keywords):
                return version
            if len(self._versions) >= _MAX_BUILDS:
                raise Declined("the model's keywords or attributes keep changing")
            return self._build(keywords)

    def _known(self, keywords: Keywords) -> _Version | None:
        return next((v for v in self._versions if v.keywords == keywords and v.holds()), None)

    def _build(self, keywords: Keywords) -> _Version:
        version, root = _Version(keywords), self.model.root
        values = {name: value for name, (_, value) in keywords.items()}
        try:
            with torch.inference_mode(False), torch.no_grad():
                self._guard(version, State([root], {}))
                if self._builder is None:
                    is_inductor = self.runtime == "inductor"
                    self._builder = InductorBuilder() if is_inductor else OnnxBuilder(self.runtime)
                flat = Flat(trial_copy(root), self.inputs.specs, values)
                trial = run_trial(flat)
                version.runner = self._builder.build(flat, trial.template)
                version.table_sizes = trial.table_sizes
                self._guard(version, trial.state.again([root]))
        except NoGraph as objection:
            version.problem = objection.reason
        except Unavailable as error:
            version.problem = f"{error.message} ({error.hint})" if error.hint else error.message
        except Exception as error:  # An exporter may raise anything.
            cause = str(error).strip().partition("\n")[0][:200]
            version.problem = f"{self.runtime} cannot take this model: {cause}"
        if version.problem and self._versions:
            change = f"it was given {', '.join(values)}" if values else "the model has changed"
            version.problem = f"{change}, and {version.problem}"
        self._versions.append(version)
        return version

    def _guard(self, version: _Version, state: State) -> None:
        """An export has frozen all that the Python read, and copied every weight."""
        weights = [
            each for each in state.seen.values() if isinstance(each, Tensor) and is_ordinary(each)
        ]
        digests = {source: source.refresh() for source in map(Source.of, weights)}
        version.guards, version.weights = state.compiled(), WeightGuards(weights, digests)


def install(
    model: Runtime, verified: VerifiedInputs, variant: Variant, own_dtype: torch.dtype | None
) -> None:
    inputs, root = copy.copy(verified), model.root
    if not inputs.specs:
        raise Unavailable("a runtime needs the shapes in the recipe's [verified] inputs")
    if any(spec.in_list for spec in inputs.specs):
        raise Unavailable("a runtime takes tensors, and the model takes a list of them")
    outer, inner = (dtype_name(each or torch.float32) for each in (own_dtype, float_dtype(root)))
    if own_dtype and outer != inner:  # The runtime gets the inputs after the cast.
        inputs.specs = [
            replace(spec, dtype=inner) if (spec.dtype or "float32") == outer else spec
            for spec in inputs.specs
        ]
    orders = variant.layers.get("", {}).get("output_order", [])
    layout = OutputLayout(orders, any(map(is_channels_last, root.parameters())))
    served = Served(model, str(variant.knobs["runtime"]), inputs, layout)
    model.wrap(root, served)
    served.prepare()


def _is_dense(value: Any) -> bool:
    takes_gradients = torch.is_grad_enabled() and getattr(value, "requires_grad", False)
    return type(value) is Tensor and is_ordinary(value) and not takes_gradients


def _defaults(model: nn.Module) -> Keywords:
    if isinstance(model, torch.jit.ScriptModule):
        return {}
    parameters = inspect.signature(model.forward).parameters.values()
    return {p.name: (type(p.default), p.default) for p in parameters if is_immutable(p.default)}
