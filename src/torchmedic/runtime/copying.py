"""Copies of a model that share its weights and none of its state."""

import copy
import functools
import gc
import importlib.util
import logging
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchmedic.core.errors import Unavailable
from torchmedic.graph.weights import lazy_copy

Memo = dict[int, Any]
# The one attribute that `apply` gives a model.
RECIPE_ATTRIBUTE = "_torchmedic"

# These belong to the whole process, and lead to all of it.
_PROCESS_WIDE = (type, ModuleType, CodeType, FrameType, logging.Logger)
_MUTABLE = (dict, list, set, deque, bytearray, np.ndarray)


def clone(model: nn.Module) -> nn.Module:
    """A copy that can be rewritten, cast and run without any effect on `model`.

    Its parameters are new, frozen objects on the same storage. Buffers are copied, since a
    forward pass may write to them. Closures over the model's modules get the copy's modules.
    """
    return _copy(model, independent=False)[0]


def faithful_copy(model: nn.Module, independent: bool = True) -> nn.Module:
    """Raises `Unavailable` if code in the copy would still reach `model`.

    The parameters of an `independent` copy are as the model's, and never change with those.
    """
    twin, memo = _copy(model, independent)
    for value, function in _reachable(twin, _referents):
        duplicated = memo.get(id(value), value) is not value
        if duplicated and (issubclass(type(value), _MUTABLE) or type(value).__dictoffset__):
            holder = f"the function {function.__qualname__}" if function else "a hook or attribute"
            raise Unavailable(
                f"the model cannot be copied faithfully: {holder} refers to a "
                f"{type(value).__name__} of the model's, and would go on using the original's",
                "pass inplace=True to tune the model itself",
            )
    return twin


def trial_copy(model: nn.Module) -> nn.Module:
    """An untuned copy to run on made-up inputs, of which the user's hooks must see nothing.

    The root's own hooks are left out, since they run around whatever stands in for its `forward`.
    """
    twin = faithful_copy(model, independent=False)
    for name, module in twin.named_modules():
        for table in (module._forward_hooks, module._forward_pre_hooks):
            for key in [key for key, hook in table.items() if not is_torch_hook(hook)]:
                if module is not twin:
                    raise Unavailable(f"there is a hook on {name}, which must see the real calls")
                del table[key]
    return twin


def with_same_tensors(model: nn.Module) -> nn.Module:
    """A copy that has the very parameters and buffers of `model`, so one optimizer trains both."""
    twin = faithful_copy(model, independent=False)
    for own, original in zip(twin.modules(), model.modules(), strict=True):
        for table in ("_parameters", "_buffers"):
            for name, tensor in getattr(original, table).items():
                getattr(own, table)[name] = tensor
    return twin


def is_torch_hook(hook: Any) -> bool:
    """Weight norm, spectral norm and pruning."""
    return type(hook).__module__.startswith("torch.nn.utils")


def _shared_weights(model: nn.Module) -> list[nn.Parameter]:
    """The parameters whose storage a copy shares: those that only the user writes, visibly."""
    renormed = {
        id(module.weight)
        for module in model.modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None
    }
    return [
        weight
        for weight in model.parameters()
        if type(weight) in (nn.Parameter, Tensor)
        and not weight.is_inference()
        and id(weight) not in renormed
    ]


def _copy(model: nn.Module, independent: bool) -> tuple[nn.Module, Memo]:
    with torch.inference_mode(False):
        memo = _tensor_copies(model, independent) | _outside_hooks(model)
        for module in model.modules():
            if RECIPE_ATTRIBUTE in vars(module) and not independent and module is model:
                memo[id(vars(module)[RECIPE_ATTRIBUTE])] = None
        try:
            twin, memo = _deepcopy(model, dict(memo))
        except (TypeError, RuntimeError):
            twin, memo = _deepcopy(model, memo | _uncopyable(model, memo))
        for module in twin.modules():
            # A parametrized RNN is copied with its weak references to the original's weights.
            if isinstance(module, nn.RNNBase):
                module._init_flat_weights()
        for weight in () if independent else twin.parameters():
            if weight.is_leaf:
                weight.requires_grad_(False)
    return twin, memo


def _tensor_copies(model: nn.Module, independent: bool) -> Memo:
    memo: Memo = {}
    for value, _ in _reachable(model, _data_referents):
        # deepcopy refuses tensors that are part of an autograd graph, and some sparse ones.
        if type(value) is Tensor and (not value.is_leaf or value.layout != torch.strided):
            memo[id(value)] = value.detach().clone()
    for buffer in model.buffers() if independent else ():
        if buffer.layout == torch.strided and buffer.is_shared():
            memo[id(buffer)] = buffer.detach()
    for weight in _shared_weights(model):
        # Shared memory is there so that others may write to it.
        is_shared = not independent or (weight.layout == torch.strided and weight.is_shared())
        data = weight.data if is_shared else lazy_copy(weight)
        copied = memo[id(weight)] = nn.Parameter(data, independent and weight.requires_grad)
        vars(copied).update(vars(weight))
        for hook in (weight._backward_hooks or {}).values() if copied.requires_grad else ():
            copied.register_hook(hook)
    return memo


def _outside_hooks(model: nn.Module) -> Memo:
    """Objects that the model knows only as hooks. They are the user's, who reads their results."""
    tables = [t for m in model.modules() for t in (m._forward_hooks, m._forward_pre_hooks) if t]
    if not tables:
        return {}
    skipped = set(map(id, tables))
    owned = {
        id(value)
        for value, _ in _reachable(model, lambda v: [] if id(v) in skipped else _data_referents(v))
    }
    return {
        id(part): part
        for table in tables
        for hook in table.values()
        for part in _hook_parts(hook)
        if id(part) not in owned and not is_torch_hook(part)
    }


def _hook_parts(hook: Any) -> list[Any]:
    if isinstance(hook, functools.partial):
        return [*_hook_parts(hook.func), *hook.args, *hook.keywords.values()]
    if isinstance(hook, MethodType):
        return [hook.__self__]
    return [] if isinstance(hook, FunctionType) else [hook]


def _uncopyable(model: nn.Module, memo: Memo) -> Memo:
    """Attributes such as a lock or an open file, which both models then share."""
    modules = {id(module): module for module in model.modules()}
    shared: Memo = {}
    for module in modules.values():
        for value in vars(module).values():
            try:
                copy.deepcopy(value, memo | modules)
            except (TypeError, RuntimeError):
                shared[id(value)] = value
    return shared


@functools.cache
def _copier() -> Any:
    """The module `copy`, as one that looks for functions in its memo. Python 3.14's does not."""
    spec: Any = copy.__spec__
    private: Any = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(private)
    vars(private).get("_atomic_types", set()).discard(FunctionType)
    private._deepcopy_dispatch[FunctionType] = lambda function, memo: function
    return private


def _deepcopy(model: nn.Module, memo: Memo) -> tuple[nn.Module, Memo]:
    """deepcopy shares functions. This one also copies those that have captured the model."""
    parts = set(map(id, (*model.modules(), *model.parameters(), *model.buffers())))
    captured: list[tuple[FunctionType, FunctionType]] = []
    for value, _ in _reachable(model, _closure_referents):
        if type(value) is FunctionType and _captures(value, parts):
            cells = [
                CellType() if _captures(cell, parts) else cell for cell in value.__closure__ or ()
            ]
            new = FunctionType(value.__code__, value.__globals__, closure=tuple(cells))
            memo[id(value)] = functools.update_wrapper(new, value)
            captured.append((value, new))
    twin = _copier().deepcopy(model, memo)

    def rebound(value: Any) -> Any:
        return _copier().deepcopy(value, memo) if _captures(value, parts) else value

    for old, new in captured:
        for old_cell, cell in zip(old.__closure__ or (), new.__closure__ or (), strict=True):
            if cell is not old_cell:
                cell.cell_contents = rebound(old_cell.cell_contents)
        new.__defaults__ = tuple(map(rebound, old.__defaults__ or ()))
        new.__kwdefaults__ = {k: rebound(v) for k, v in (old.__kwdefaults__ or {}).items()}
        # update_wrapper pointed `__wrapped__` at the old function.
        new.__dict__ = {name: rebound(value) for name, value in vars(old).items()}
    return twin, memo


def _captures(value: Any, parts: set[int]) -> bool:
    """Whether `value` is one of the model's `parts`, or holds one through functions alone."""

    def referents(value: Any) -> list[Any]:
        if type(value) is FunctionType:
            return _captured(value)
        return gc.get_referents(value) if type(value) in (CellType, MethodType) else []

    return any(id(found) in parts for found, _ in _reachable(value, referents))


def _captured(function: FunctionType) -> list[Any]:
    keyword_defaults = (function.__kwdefaults__ or {}).values()
    return [*(function.__closure__ or ()), *(function.__defaults__ or ()), *keyword_defaults]


def _data_referents(value: Any) -> list[Any]:
    if issubclass(type(value), (*_PROCESS_WIDE, FunctionType, Tensor)):
        return []
    return gc.get_referents(value)


def _closure_referents(value: Any) -> list[Any]:
    return _captured(value) if type(value) is FunctionType else _data_referents(value)


def _referents(value: Any) -> list[Any]:
    """All that code could reach from `value`, including the globals that a function names."""
    if type(value) is weakref.ref:
        return [value()]
    if type(value) is not FunctionType:
        return _data_referents(value)
    named = [value.__globals__.get(name) for name in value.__code__.co_names]
    # Functions of other files are libraries, which know nothing of this model.
    nearby = [
        found
        for found in named
        if type(found) is not FunctionType or found.__globals__ is value.__globals__
    ]
    return [*_captured(value), *nearby]


def _reachable(
    start: Any, referents: Callable[[Any], list[Any]]
) -> Iterator[tuple[Any, FunctionType | None]]:
    """Each object that `start` leads to, with the first function on the way to it."""
    seen = {id(start)}
    pending: list[tuple[Any, FunctionType | None]] = [(start, None)]
    while pending:
        value, function = pending.pop()
        yield value, function
        if function is None and type(value) is FunctionType:
            function = value
        for found in referents(value):
            if id(found) not in seen:
                seen.add(id(found))
                pending.append((found, function))
