"""`torchmedic.apply`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TypeVar, cast

import torch
from torch import nn

from torchmedic.catalog.knobs import active, require_in_effect
from torchmedic.catalog.recipe import load_recipe
from torchmedic.core import matches
from torchmedic.core.bootstrap import is_off
from torchmedic.core.errors import TorchmedicError, Unavailable
from torchmedic.core.machine import cpu_name
from torchmedic.kernels.registry import all_kernels
from torchmedic.records.recipe import Recipe
from torchmedic.runtime.context import Policy
from torchmedic.runtime.copying import with_same_tensors
from torchmedic.runtime.fingerprint import for_these_weights, quick_digests
from torchmedic.runtime.identity import identify
from torchmedic.runtime.model import Runtime, runtime_of
from torchmedic.runtime.stats import warn
from torchmedic.runtime.structure import set_eval, structure_hash
from torchmedic.runtime.training import tune_for_training
from torchmedic.runtime.tuning import Tuning, convert_back, install, tune

Model = TypeVar("Model", bound=nn.Module)


def apply(
    model: Model, recipe: str | os.PathLike[str] = "torchmedic.toml", *, inplace: bool = False
) -> Model:
    """A model of the same class, in eval mode, that runs as the recipe file says.

    `model` is left untouched, and the copy shares its memory until either is written to. With
    `inplace`, `model` itself is returned. A recipe that was made for training gives a model that
    trains, with the very parameters of `model`.
    """
    if not isinstance(model, nn.Module):
        raise TorchmedicError(f"apply() takes an nn.Module, not a {type(model).__name__}")
    if not isinstance(recipe, str | os.PathLike):
        raise TorchmedicError(f"apply() takes a recipe's path, not a {type(recipe).__name__}")
    loaded = load_recipe(Path(recipe))
    if is_off():
        return model if loaded.verified.get("train") else cast(Model, set_eval(model))
    if inplace:
        convert_back(model)
    loaded = _table_for(model, loaded, recipe) if loaded.models else loaded
    _require_structure(model, loaded, recipe)
    try:
        tuned, doubts = apply_loaded(model, loaded, recipe, inplace)
    except Unavailable as error:
        if loaded.verified.get("train"):
            raise TorchmedicError(error.message, error.hint) from None
        if model.training:
            raise TorchmedicError(error.message, f"{error.hint}, or call eval() first") from None
        warn(f"{error.message}. The original model is returned, untuned; {error.hint}")
        return model
    if doubts:
        warn(f"recipe '{recipe}': {'; '.join(doubts)}")
    return cast(Model, tuned)


def apply_loaded(
    model: nn.Module,
    recipe: Recipe,
    path: object,
    inplace: bool,
    under_run: Policy | None = None,
    name: str | None = None,
) -> tuple[nn.Module, list[str]]:
    """The tuned model, and the reasons to doubt that it gains what the recipe says.

    Under `run`, nothing of the model changes.
    """
    doubts = _other_circumstances(recipe, path, under_run is not None)
    if recipe.verified.get("train"):
        model = model if inplace else with_same_tensors(model)
        return model, doubts + _not_applied(tune_for_training(model, recipe.variant), recipe)
    watched = recipe.verified if recipe.is_for_forward else {}
    variant, other_weights = for_these_weights(model, recipe)
    tuning = Tuning(variant, watched.get("inputs", ()), watched.get("tied", ()))
    if under_run:
        install(model, replace(tuning, policy=under_run, converts=False, name=name))
    else:
        model = tune(model, tuning, inplace)
    runtime = runtime_of(model)
    assert runtime
    if not other_weights and recipe.verified.get("weights"):
        runtime.context.on_new_weights = _WeightWatch(runtime, recipe)
    return model, [*filter(None, [other_weights]), *doubts, *_not_applied(runtime, recipe)]


class _WeightWatch:
    """Weights that are written later are not those that a loss was measured on either."""

    def __init__(self, runtime: Runtime, recipe: Recipe) -> None:
        self._runtime, self._recipe = runtime, recipe
        self._digests = quick_digests(runtime.root) if self._is_lossy else []

    @property
    def _is_lossy(self) -> bool:
        options = self._runtime.context.options
        return bool(options.precision or options.dtype)

    def __call__(self) -> None:
        context, root = self._runtime.context, self._runtime.root
        if self._is_lossy and (digests := quick_digests(root)) != self._digests:
            self._digests = digests
            if other_weights := for_these_weights(root, self._recipe)[1]:
                context.options = replace(context.options, precision=None, dtype=None)
                context.tell(f": {other_weights}")


def _table_for(model: nn.Module, recipe: Recipe, path: object) -> Recipe:
    """The part of a program's recipe that is for this model."""
    identity = identify(model)
    table = recipe.find(*identity) if identity else None
    if table is not None:
        matches.note(table)
        return recipe.of_model(table)
    kind = type(model).__name__
    classes = sorted({each.class_name for each in recipe.models.values()})
    if kind in classes:
        raise TorchmedicError(
            f"recipe '{path}' was verified on a {kind} with other modules, parameter shapes or "
            "dtypes",
            "run torchmedic doctor on this program",
        )
    raise TorchmedicError(
        f"recipe '{path}' has no table for a {kind}",
        f"pass the module that the program calls: its {' or its '.join(classes)}",
    )


def _require_structure(model: nn.Module, recipe: Recipe, path: object) -> None:
    with_dtypes = recipe.format >= 2
    if recipe.verified.get("structure") not in (None, structure_hash(model, with_dtypes)):
        what = "parameter shapes or dtypes" if with_dtypes else "parameter shapes"
        raise TorchmedicError(
            f"recipe '{path}' was verified on a model with other modules or {what}",
            "run torchmedic doctor on this model",
        )


def _other_circumstances(recipe: Recipe, path: object, under_run: bool) -> list[str]:
    doubts = []
    if recipe.verified.get("cpu", cpu_name()) != cpu_name():
        doubts.append(
            f"it was verified on the CPU {recipe.verified['cpu']}, and this is {cpu_name()}"
        )
    # What follows the plus, such as `cpu` or `cu130`, names a build with the same CPU kernels.
    versions = recipe.verified.get("torch", torch.__version__), torch.__version__
    if len({str(version).partition("+")[0] for version in versions}) > 1:
        doubts.append(f"it was verified on torch {versions[0]}, and this is {versions[1]}")
    try:
        require_in_effect(active(recipe.variant.knobs, process=True))
    except Unavailable as error:
        cure = "" if under_run else f" (start with: torchmedic run {path} -- COMMAND)"
        doubts.append(f"{error.message}{cure}")
    return doubts


def _not_applied(runtime: Runtime, recipe: Recipe) -> list[str]:
    knobs = recipe.variant.knobs
    doubts = [f"{knob}={knobs[knob]} has no effect: {why}" for knob, why in runtime.skipped.items()]
    named = {hints["kernel"] for hints in recipe.variant.layers.values() if "kernel" in hints}
    if lacking := named and named - {kind.name for kind in all_kernels()}:
        names = ", ".join(sorted(lacking))
        doubts.append(
            f"layers that name a kernel which is not available here ({names}) use another"
        )
    return doubts
