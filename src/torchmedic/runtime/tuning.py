"""Gives a model what a variant's knobs ask for."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.calls.trees import tensors
from torchmedic.catalog.knobs import active
from torchmedic.core.errors import TorchmedicError, Unavailable, unknown
from torchmedic.graph.options import Options
from torchmedic.records.run import Value, Variant
from torchmedic.runtime import interception
from torchmedic.runtime.context import Policy
from torchmedic.runtime.copying import RECIPE_ATTRIBUTE, faithful_copy
from torchmedic.runtime.denormals import flush_denormals, require_flush
from torchmedic.runtime.fork import end_threads_before_fork
from torchmedic.runtime.generation import take_generation
from torchmedic.runtime.knobs import bucket, dtype, fastpath, graphs, tables, weights
from torchmedic.runtime.model import Runtime, runtime_of
from torchmedic.runtime.stats import warn
from torchmedic.runtime.structure import float_dtype, set_eval
from torchmedic.runtime.switches import onednn_off
from torchmedic.runtime.verified import Tied, VerifiedInputs


@dataclass(frozen=True)
class Tuning:
    variant: Variant
    # The shapes that `forward` was verified on.
    inputs: Sequence[str] = ()
    tied: Tied = ()
    policy: Policy = Policy()  # noqa: RUF009
    # Whether `dtype` and `weights` may convert the model's weights. Otherwise its graphs do that.
    converts: bool = True
    name: str | None = None
    # The model's float type before it was converted.
    own_dtype: torch.dtype | None = None


def tune(model: nn.Module, tuning: Tuning, inplace: bool = False) -> nn.Module:
    """What `apply` returns. Raises `Unavailable` if `model` cannot be copied faithfully."""
    for module in model.modules():
        if RECIPE_ATTRIBUTE in vars(module) and not (inplace and module is model):
            raise TorchmedicError(
                "the model, or a part of it, has been through torchmedic.apply() already",
                "apply the recipe to the original model",
            )
    _require_layers(model, tuning.variant)
    root = set_eval(model if inplace else faithful_copy(model))
    if not inplace:
        tables.narrow_tables(root, tuning.variant)
    tuning = replace(tuning, own_dtype=float_dtype(root))
    vars(root)[RECIPE_ATTRIBUTE] = _Applied(root, tuning)
    runtime = install(root, tuning)
    runtime.warns = True
    if not inplace:
        runtime.wrappers.append(_Unwritten(model))
    return root


def convert_back(model: nn.Module) -> None:
    """For a model that is tuned in place a second time."""
    applied = vars(model).get(RECIPE_ATTRIBUTE)
    if applied and applied.tuning.own_dtype not in (None, float_dtype(model)):
        model.to(applied.tuning.own_dtype)


def _require_layers(model: nn.Module, variant: Variant) -> None:
    names = [name for name, _ in model.named_modules()]
    for name in variant.layers.keys() - set(names):
        raise unknown("layer in the recipe:", name, names)


def install(root: nn.Module, tuning: Tuning) -> Runtime:
    """Take the calls of `root`. `skipped` of the result names the knobs that can have no effect."""
    _require_layers(root, tuning.variant)
    end_threads_before_fork()
    take_generation()
    runtime = Runtime(root, Options.of(tuning.variant), tuning.policy, tuning.name)
    runtime.adopt(replacing=True)
    runtime.wants_graphs, runtime.follows_a_recipe = False, True
    verified = VerifiedInputs(tuning.inputs, tuning.tied)
    knobs = active(tuning.variant.knobs, process=False)
    with torch.inference_mode(False), torch.no_grad():
        for name in sorted(knobs, key=lambda name: name == "bucket"):
            try:
                _install_knob(runtime, tuning, verified, name, knobs[name])
            except Unavailable as error:
                hint = f" ({error.hint})" if error.hint else ""
                runtime.skipped[name] = error.message + hint
    usable = tuning.variant.without(*runtime.skipped)
    runtime.context.options = replace(Options.of(usable), dtype=runtime.context.options.dtype)
    if verified.specs:
        runtime.wrap(root, _InputWatch(verified))
    return runtime


def _install_knob(
    runtime: Runtime, tuning: Tuning, verified: VerifiedInputs, name: str, value: Value
) -> None:
    if name == "denormals":
        require_flush()
        runtime.contexts.append(flush_denormals)
    elif name == "onednn":
        runtime.contexts.append(onednn_off)
    elif name == "fastpath":
        fastpath.install(runtime)
    elif name == "bucket":
        bucket.install(runtime, verified.specs, str(value))
    elif name == "runtime":
        from torchmedic.runtime.runtimes.served import install as install_runtime

        install_runtime(runtime, verified, tuning.variant, tuning.own_dtype)
    elif name == "dtype" and tuning.converts:
        dtype.install(runtime, tuning.own_dtype, getattr(torch, str(value)))
    elif not (name == "weights" and tuning.converts and weights.convert(runtime.root, str(value))):
        graphs.require_effect(runtime.root, tuning.variant, name)
        runtime.wants_graphs = True
        if name == "dtype":
            runtime.context.options = replace(
                runtime.context.options, dtype=getattr(torch, str(value))
            )
    if name == "weights" and value == "csr":
        runtime.wants_graphs = True


class _InputWatch:
    def __init__(self, verified: VerifiedInputs) -> None:
        self.verified = verified

    def __call__(self, run: Any, args: Any, kwargs: Any) -> Any:
        if not self.verified.has_warned:
            given = [tensor for value in (*args, *kwargs.values()) for tensor in tensors(value)]
            if objection := self.verified.objection(given):
                self.verified.has_warned = True
                warn(objection)
        return run(*args, **kwargs)


class _Unwritten:
    """A program that writes to the original's weights expects them of its copy too."""

    def __init__(self, original: nn.Module) -> None:
        self._weights: list[Tensor] = [
            weight for weight in original.parameters() if not weight.is_inference()
        ]
        self._versions = [weight._version for weight in self._weights]
        weakref.finalize(original, self._weights.clear).atexit = False

    def __call__(self, run: Any, args: Any, kwargs: Any) -> Any:
        versions = [weight._version for weight in self._weights]
        if versions and versions != self._versions:
            raise RuntimeError(
                "the original model's weights have changed since torchmedic.apply(), and this "
                "copy still has the old ones; call apply() again"
            )
        return run(*args, **kwargs)


class _Applied:
    """The attribute by which a copy or a pickle of a tuned model is tuned too."""

    def __init__(self, root: nn.Module, tuning: Tuning) -> None:
        self.root, self.tuning = weakref.ref(root), tuning

    def __reduce__(self) -> Any:
        return _Copied, (self.root(), self.tuning)


class _Copied(_Applied):
    """Its model is still being built, so it is tuned at its first call."""

    def __init__(self, root: nn.Module, tuning: Tuning) -> None:
        super().__init__(root, tuning)
        self.methods = {
            "forward",
            *(dtype.entry_methods(root) if "dtype" in tuning.variant.knobs else ()),
        }
        interception.serve(root, self)

    def __call__(self, function: Any, name: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        runtime = runtime_of(module) or install(module, self.tuning)
        runtime.warns = True
        return runtime.root_site(function, name, module, args, kwargs)
