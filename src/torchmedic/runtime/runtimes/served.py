"""Decides for each call whether the runtime may serve it."""

import inspect
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.core.errors import Unavailable
from torchmedic.runtime.calls import Calls
from torchmedic.runtime.copying import trial_copy
from torchmedic.runtime.entry import Run
from torchmedic.runtime.finite import is_finite
from torchmedic.runtime.guards import Guards
from torchmedic.runtime.overrides import is_plain, need_gradients, torch_intervenes
from torchmedic.runtime.runtimes.builders import Builder, Declined, Runner, make_builder
from torchmedic.runtime.runtimes.conditions import INDEX
from torchmedic.runtime.runtimes.flat import Flat
from torchmedic.runtime.runtimes.state import PythonState
from torchmedic.runtime.runtimes.trial import run_trial
from torchmedic.runtime.structure import positional_parameters
from torchmedic.runtime.tracing.standins import is_constant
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
    guards: Guards
    runner: Runner | None = None
    table_sizes: dict[int, int] = field(default_factory=dict)
    problem: str = ""


class Served:
    """The forward of a model on a runtime. `eager` takes the calls that the runtime cannot."""

    eager: Run

    def __init__(self, root: nn.Module, runtime: str, inputs: VerifiedInputs, calls: Calls) -> None:
        self.root, self.runtime, self.inputs, self.calls = root, runtime, inputs, calls
        self.parameters = positional_parameters(root)
        unnamed = iter(range(len(inputs.specs)))
        self.names = [spec.name or self._name(next(unnamed)) for spec in inputs.specs]
        self.defaults = _defaults(root)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._process = os.getpid()
        self._builder: Builder | None = None
        self._versions: list[_Version] = []

    def _name(self, position: int) -> str:
        return self.parameters[position] if position < len(self.parameters) else str(position)

    def prepare(self) -> None:
        """Build for the verified call. Raises `Unavailable` if that cannot be done."""
        if problem := self._build({}).problem:
            raise Unavailable(problem)

    def attach(self, eager: Run) -> "Served":
        """Called last, when the model's attributes are final."""
        self.eager = eager
        PythonState(self._versions[0].guards).add_model(self.root)
        return self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch_intervenes(self.calls):
            try:
                return self._serve(args, kwargs)
            except Declined as declined:
                reason = str(declined)
            # The warning about unverified inputs has said that one already.
            said = reason == _OUTSIDE and self.calls.warned_of_inputs
            self.calls.fall_back(reason, quietly=said)
        return self.eager(*args, **kwargs)

    def _serve(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given = {self._name(position): value for position, value in enumerate(args)} | kwargs
        if len(given) != len(args) + len(kwargs):
            raise Declined("an argument is given twice")
        inputs: list[Any] = [given.pop(name, None) for name in self.names]
        if not all(map(_is_dense, inputs)) or not self.inputs.admit(inputs):
            raise Declined(_OUTSIDE)
        if not all(map(is_constant, given.values())):
            raise Declined(_OUTSIDE)
        keywords = {name: (type(value), value) for name, value in given.items()}
        version = self._find({k: v for k, v in keywords.items() if self.defaults.get(k) != v})
        if version.runner is None:
            raise Declined(version.problem)
        if need_gradients(version.guards.tensors):
            raise Declined("a weight requires gradients")
        self._check_values(inputs, version)
        return version.runner(inputs)

    def _check_values(self, inputs: list[Tensor], version: _Version) -> None:
        for name, x in zip(self.names, inputs, strict=True):
            # A runtime's ReLU or max pool may lose a NaN. Additive masks are full of infinities.
            if not is_finite(x) and ("mask" not in name or x.isnan().any()):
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
            return self._build(keywords, guard_model=True)

    def _known(self, keywords: Keywords) -> _Version | None:
        return next((v for v in self._versions if v.keywords == keywords and v.guards.hold()), None)

    def _build(self, keywords: Keywords, guard_model: bool = False) -> _Version:
        version = _Version(keywords, Guards())
        values = {name: value for name, (_, value) in keywords.items()}
        try:
            with torch.inference_mode(False), torch.no_grad():
                state = PythonState(version.guards)
                if guard_model:
                    state.add_model(self.root)
                self._builder = self._builder or make_builder(self.runtime)
                flat = Flat(trial_copy(self.root), self.inputs.specs, values)
                trial = run_trial(flat, state)
                version.runner = self._builder.build(flat, trial.template)
                version.table_sizes = trial.table_sizes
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

    def __getstate__(self) -> dict[str, Any]:
        # A copy builds its own runtime on its first call.
        return vars(self) | {"_builder": None, "_versions": []}


def _is_dense(value: Any) -> bool:
    return is_plain(value) and value.is_cpu and value.layout == torch.strided


def _defaults(model: nn.Module) -> Keywords:
    if isinstance(model, torch.jit.ScriptModule):
        return {}
    parameters = inspect.signature(model.forward).parameters.values()
    return {p.name: (type(p.default), p.default) for p in parameters if is_constant(p.default)}
