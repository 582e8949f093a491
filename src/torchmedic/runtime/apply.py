"""`torchmedic.apply`."""

import os
from pathlib import Path
from typing import TypeVar, cast

import torch
from torch import nn

from torchmedic.catalog.knobs import active, require_in_effect
from torchmedic.catalog.recipe import Recipe, load_recipe
from torchmedic.core import matches
from torchmedic.core.errors import TorchmedicError, Unavailable
from torchmedic.core.heap import release_free_memory, trim_heap
from torchmedic.core.machine import cpu_name
from torchmedic.kernels.registry import all_kernels
from torchmedic.runtime.calls import warn
from torchmedic.runtime.entry import Supervisor
from torchmedic.runtime.fingerprint import for_these_weights
from torchmedic.runtime.fork import end_threads_before_fork
from torchmedic.runtime.identity import identify
from torchmedic.runtime.plan import Plan
from torchmedic.runtime.structure import structure_hash
from torchmedic.runtime.training import tune_for_training
from torchmedic.runtime.training.ordinary import with_same_tensors
from torchmedic.runtime.tuning import plan_of, restore, tune

Model = TypeVar("Model", bound=nn.Module)


def apply(
    model: Model, recipe: str | os.PathLike[str] = "torchmedic.toml", *, inplace: bool = False
) -> Model:
    """A model of the same class, for inference, rewritten as the recipe file says.

    `model` is left untouched, and weights that need no rewriting are shared with it. With
    `inplace`, `model` itself is rewritten and returned. A recipe that was made for training gives
    a model that trains, with the very parameters of `model`.
    """
    if not isinstance(model, nn.Module):
        raise TorchmedicError(f"apply() takes an nn.Module, not a {type(model).__name__}")
    if not isinstance(recipe, str | os.PathLike):
        raise TorchmedicError(f"apply() takes a recipe's path, not a {type(recipe).__name__}")
    loaded = load_recipe(Path(recipe))
    for module in model.modules():
        if (plan := plan_of(module)) and plan.entry.supervisor:
            plan.entry.supervisor.give_back()
    if inplace:
        restore(model)
    if loaded.models:
        loaded = _table_for(model, loaded, recipe)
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
    supervisor: Supervisor | None = None,
) -> tuple[nn.Module, list[str]]:
    """The tuned model, and the reasons to doubt that it gains what the recipe says."""
    _require_structure(model, recipe, path)
    end_threads_before_fork()
    circumstances = _other_circumstances(recipe, path, under_run=bool(supervisor))
    if recipe.verified.get("train"):
        trained = tune_for_training(model if inplace else with_same_tensors(model), recipe.variant)
        return trained.root, [*circumstances, *_not_applied(trained)]
    watched = recipe.verified if recipe.is_for_forward else {}
    inputs, tied = watched.get("inputs", ()), watched.get("tied", ())
    variant, other_weights = for_these_weights(model, recipe)
    tuned = tune(model, variant, inputs, tied, inplace, supervisor)
    plan = plan_of(tuned)
    assert plan is not None
    doubts = [other_weights] if other_weights else []
    doubts += [*circumstances, *_not_applied(plan)]
    # Rewriting frees several times the weights, which an allocator may hold.
    if supervisor:
        trim_heap()
    else:
        release_free_memory()
    return tuned, doubts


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
    here = {"cpu": ("the CPU", cpu_name()), "torch": ("torch", str(torch.__version__))}
    doubts = [
        f"it was verified on {what} {recipe.verified[key]}, and this is {actual}"
        for key, (what, actual) in here.items()
        if recipe.verified.get(key, actual) != actual
    ]
    try:
        require_in_effect(active(recipe.variant.knobs, process=True))
    except Unavailable as error:
        cure = "" if under_run else f" (start with: torchmedic run {path} -- COMMAND)"
        doubts.append(f"{error.message}{cure}")
    return doubts


def _not_applied(plan: Plan) -> list[str]:
    doubts = [
        f"{knob}={plan.knobs[knob]} has no effect: {why}" for knob, why in plan.skipped.items()
    ]
    # A hint stays in a recipe when its kernel's knob is turned off, and then means nothing.
    kinds = all_kernels() if plan.prepack else []
    off = {kind.name for kind in kinds if kind.family not in ("torch", *plan.families)}
    lacking = {
        layer.options.kernel_name
        for layer in plan.packed_layers()
        if plan.prepack and layer.options.kernel_name not in (None, layer.kernel.name, *off)
        if layer.options.kind is None
    }
    if lacking:
        names = ", ".join(sorted(map(str, lacking)))
        doubts.append(
            f"layers that name a kernel which is not available here ({names}) use another"
        )
    return doubts
