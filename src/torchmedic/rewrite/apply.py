"""`torchmedic.apply`."""

import os
import warnings
from pathlib import Path

import torch
from torch import nn

from torchmedic.catalog.knobs import active, require_in_effect
from torchmedic.catalog.recipe import load_recipe
from torchmedic.core.errors import TorchmedicError, Unavailable
from torchmedic.core.machine import cpu_name
from torchmedic.rewrite.heap import release_free_memory
from torchmedic.rewrite.structure import structure_hash
from torchmedic.rewrite.tuned import Tuned, make_plan


def apply(model: nn.Module, recipe: str | os.PathLike[str] = "torchmedic.toml") -> nn.Module:
    """A drop-in replacement for `model`, for inference, rewritten as the recipe file says.

    `model` is left untouched. Weights that need no rewriting are shared with it.
    """
    if not isinstance(model, nn.Module):
        raise TorchmedicError(f"apply() takes an nn.Module, not a {type(model).__name__}")
    if not isinstance(recipe, str | os.PathLike):
        raise TorchmedicError(f"apply() takes a recipe's path, not a {type(recipe).__name__}")
    loaded = load_recipe(Path(recipe))
    verified = loaded.verified
    if "structure" in verified and verified["structure"] != structure_hash(model):
        raise TorchmedicError(
            f"recipe '{recipe}' was verified on a model with other modules or parameter shapes",
            "run torchmedic doctor on this model",
        )
    doubts = [
        f"it was verified on {what} {verified[key]}, and this is {here}"
        for key, what, here in [
            ("cpu", "the CPU", cpu_name()),
            ("torch", "torch", torch.__version__),
        ]
        if verified.get(key, str(here)) != str(here)
    ]
    try:
        require_in_effect(active(loaded.variant.knobs, process=True))
    except Unavailable as error:
        doubts.append(f"{error.message} (start with: torchmedic run {recipe} -- COMMAND)")
    if doubts:
        warnings.warn(f"torchmedic: recipe '{recipe}': {'; '.join(doubts)}", stacklevel=2)
    tuned = Tuned(model, make_plan(model, loaded.variant, verified.get("inputs", ())))
    release_free_memory()  # Rewriting frees several times the weights, which an allocator may hold.
    return tuned
