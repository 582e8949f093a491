"""Compute in another float type, behind the model's own."""

import inspect
from typing import Any

import torch
from torch import nn

from torchmedic.calls.trees import map_tensors, tensors
from torchmedic.core.errors import Unavailable
from torchmedic.runtime.model import Run, Runtime
from torchmedic.runtime.structure import float_dtype


def recast(value: Any, old: torch.dtype, new: torch.dtype, skipped: tuple[int, ...] = ()) -> Any:
    return map_tensors(lambda t: t.to(new) if t.dtype == old else t, value, skipped)


def install(runtime: Runtime, outer: torch.dtype | None, inner: torch.dtype) -> None:
    """A model without weights has no `outer` type, and keeps that of its input."""
    root = runtime.root
    root.to(inner)
    if float_dtype(root) not in (None, inner):
        raise Unavailable("the model's weights did not take the type")

    def cast(run: Run, args: Any, kwargs: Any) -> Any:
        if torch.is_autocast_enabled("cpu"):
            raise RuntimeError("the recipe sets dtype, so the model cannot run under autocast")
        floats = (t.dtype for t in tensors((args, kwargs)) if t.is_floating_point())
        own = outer or next(floats, inner)
        args, kwargs = recast((args, kwargs), own, inner)
        # An object that was passed in and comes out again, such as a cache, must stay that object.
        given = tuple(map(id, (*args, *kwargs.values())))
        return recast(run(*args, **kwargs), inner, own, given)

    runtime.wrappers.append(cast)
    runtime.enter_by(entry_methods(root))
    if outer not in (None, inner):
        refuse_saving(root)


def entry_methods(model: nn.Module) -> list[str]:
    """Methods such as `encode` may use the weights themselves, so they too need their casts."""
    return [
        name
        for name in dir(type(model))
        if not name.startswith("_")
        and not hasattr(nn.Module, name)
        and not isinstance(inspect.getattr_static(type(model), name), staticmethod)
        and inspect.isfunction(getattr(type(model), name, None))
    ]


def refuse_saving(model: nn.Module) -> None:
    if _refuse not in model._state_dict_pre_hooks.values():
        model.register_state_dict_pre_hook(_refuse)


def _refuse(*_: Any) -> None:
    raise RuntimeError(
        "the recipe has converted this model's weights; "
        "save the original model's state_dict, or save it before apply()"
    )
