"""`torchmedic.apply`."""

import os
from pathlib import Path
from typing import TypeVar, cast

import torch
from torch import nn

from torchmedic.catalog.knobs import active, require_in_effect
from torchmedic.catalog.recipe import Recipe, load_recipe
from torchmedic.core.errors import TorchmedicError, Unavailable
from torchmedic.core.machine import cpu_name
from torchmedic.kernels.registry import all_kernels
from torchmedic.rewrite.calls import warn
from torchmedic.rewrite.fork import end_threads_before_fork
from torchmedic.rewrite.heap import release_free_memory
from torchmedic.rewrite.plan import Plan
from torchmedic.rewrite.structure import structure_hash
from torchmedic.rewrite.tuning import plan_of, restore, tune

Model = TypeVar("Model", bound=nn.Module)


def apply(
    model: Model, recipe: str | os.PathLike[str] = "torchmedic.toml", *, inplace: bool = False
) -> Model:
    """A model of the same class, for inference, rewritten as the recipe file says.

    `model` is left untouched, and weights that need no rewriting are shared with it. With
    `inplace`, `model` itself is rewritten and returned.
    """
    if not isinstance(model, nn.Module):
        raise TorchmedicError(f"apply() takes an nn.Module, not a {type(model).__name__}")
    if not isinstance(recipe, str | os.PathLike):
        raise TorchmedicError(f"apply() takes a recipe's path, not a {type(recipe).__name__}")
    loaded = load_recipe(Path(recipe))
    if inplace:
        restore(model)
    _require_structure(model, loaded, recipe)
    end_threads_before_fork()
    inputs, tied = loaded.verified.get("inputs", ()), loaded.verified.get("tied", ())
    try:
        tuned = tune(model, loaded.variant, inputs, tied, inplace)
    except Unavailable as error:
        if model.training:
            raise TorchmedicError(error.message, f"{error.hint}, or call eval() first") from None
        warn(f"{error.message}. The original model is returned, untuned; {error.hint}")
        return model
    plan = plan_of(tuned)
    assert plan is not None
    if doubts := [*_other_circumstances(loaded, recipe), *_not_applied(plan)]:
        warn(f"recipe '{recipe}': {'; '.join(doubts)}")
    release_free_memory()  # Rewriting frees several times the weights, which an allocator may hold.
    return cast(Model, tuned)


def _require_structure(model: nn.Module, recipe: Recipe, path: object) -> None:
    with_dtypes = recipe.format >= 2
    if recipe.verified.get("structure") not in (None, structure_hash(model, with_dtypes)):
        what = "parameter shapes or dtypes" if with_dtypes else "parameter shapes"
        raise TorchmedicError(
            f"recipe '{path}' was verified on a model with other modules or {what}",
            "run torchmedic doctor on this model",
        )


def _other_circumstances(recipe: Recipe, path: object) -> list[str]:
    here = {"cpu": ("the CPU", cpu_name()), "torch": ("torch", str(torch.__version__))}
    doubts = [
        f"it was verified on {what} {recipe.verified[key]}, and this is {actual}"
        for key, (what, actual) in here.items()
        if recipe.verified.get(key, actual) != actual
    ]
    try:
        require_in_effect(active(recipe.variant.knobs, process=True))
    except Unavailable as error:
        doubts.append(f"{error.message} (start with: torchmedic run {path} -- COMMAND)")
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
