"""Turn a layer whose weights are recomputed on every call into a plain layer."""

import copy
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm

from torchmedic.core.errors import Unavailable
from torchmedic.records.run import Value
from torchmedic.runtime.guards import Guards
from torchmedic.runtime.parametrizations import WeightHook, describe, steps, weight_hooks
from torchmedic.runtime.plan import Plan
from torchmedic.runtime.tracing.standins import Untraceable
from torchmedic.runtime.tracing.tracer import TENSOR, Tracer

# Where torch's own parametrizations live. In eval mode they read nothing but their tensors.
_TORCHS_OWN = ("torch.nn.utils.parametrizations", "torch.ao.pruning.sparsifier.utils")


class _CannotFold(Exception):
    pass


class _UnchangedSinceFolding:
    """Checks, as a call enters the model, what the user's own parametrizations had read."""

    def __init__(self, guards: list[tuple[str, Guards]]) -> None:
        self.guards = guards

    def __call__(self) -> AbstractContextManager[None]:
        for name, guards in self.guards:
            if not guards.hold():
                raise RuntimeError(
                    f"the parametrization of {name or 'the model'} was folded by apply(), and "
                    "a value that it read has changed since; apply the recipe again"
                )
        return nullcontext()

    def __getstate__(self) -> dict[str, Any]:
        return {"guards": []}  # A copy has only the folded weights, and nothing that could change.


def rewrite(plan: Plan, value: Value) -> None:
    folded, refusals = 0, []
    guards: list[tuple[str, Guards]] = []
    for module, name in list(plan.names.items()):
        if module not in plan.names or not describe(module) or plan.left_alone(name):
            continue
        try:
            read = _guards_of_steps(plan, module)
            layer = _folded(module)
        except _CannotFold as error:
            refusals.append(f"{name or 'the model'}: {error}")
            continue
        plan.replace(name, layer)
        guards += [(name, each) for each in read]
        folded += 1
    if not folded:
        raise Unavailable(refusals[0] if refusals else "the model has no parametrized layer")
    if guards:
        plan.entry.contexts.append(_UnchangedSinceFolding(guards))


def _guards_of_steps(plan: Plan, module: nn.Module) -> list[Guards]:
    """Show that each of the user's own steps is a function of the layer's tensors alone."""
    if not steps(module):
        return []
    lists = module.get_submodule("parametrizations")
    if any(inner._forward_hooks or inner._forward_pre_hooks for inner in lists.modules()):
        raise _CannotFold("its parametrization has hooks")
    if any(step.training for step in steps(module)):
        raise _CannotFold("its parametrization is in training mode")
    found = []
    for each in lists.children():
        originals = len([*each.parameters(recurse=False), *each.buffers(recurse=False)])
        for place, step in enumerate(each.children()):
            if type(step).__module__ in _TORCHS_OWN:
                continue
            tracer = Tracer(plan.names, lambda name: False)
            try:
                tracer.run(step, (TENSOR,) * (1 if place else originals), {})
            except Untraceable as error:
                raise _CannotFold(f"{type(step).__name__} cannot be traced: {error}") from None
            for path, read in tracer.trace.objects.items():
                # Another part of the model may change what it holds in the middle of a call.
                if not path.startswith(f"{plan.names[lists]}."):
                    raise _CannotFold(f"{type(step).__name__} reads {path}")
                if isinstance(read, Tensor):
                    tracer.trace.guards.writes_to(read)
            found.append(tracer.trace.guards)
    return found


def _folded(module: nn.Module) -> nn.Module:
    """A plain layer with the weights that `module` would compute. `module` stays as it is.

    torch's own functions for this would write to the weights, and to a class that copies share.
    """
    hooks = weight_hooks(module)
    if hooks and len(hooks) < len(module._forward_pre_hooks):
        raise _CannotFold("it has another hook, which may change what the weight is made of")
    if module.training and any(isinstance(hook, SpectralNorm) for hook in hooks.values()):
        raise _CannotFold("it is in training mode, where spectral norm changes with each call")
    state = torch.get_rng_state()
    weights = _weights(module)
    again = _weights(module)
    repeats = all(torch.equal(weights[name], again[name]) for name in weights)
    if not repeats or not torch.equal(state, torch.get_rng_state()):
        torch.set_rng_state(state)
        raise _CannotFold("its weight differs from call to call")

    layer: nn.Module = object.__new__(parametrize.type_before_parametrizations(module))
    vars(layer).update(vars(module))
    for table in ("_parameters", "_buffers", "_modules"):
        vars(layer)[table] = copy.copy(vars(module)[table])
    if hooks:
        layer._forward_pre_hooks = type(module._forward_pre_hooks)()
    for name in (source for hook in hooks.values() for source in _sources(hook)):
        layer._parameters.pop(name, None)
        layer._buffers.pop(name, None)
    if parametrize.is_parametrized(module):
        del layer._modules["parametrizations"]
    for name, weight in weights.items():
        vars(layer).pop(name, None)
        layer._parameters[name] = nn.Parameter(weight, requires_grad=False)
    return layer


def _weights(module: nn.Module) -> dict[str, Tensor]:
    weights = {}
    if parametrize.is_parametrized(module):
        lists = module.get_submodule("parametrizations")
        weights = {name: compute() for name, compute in lists.named_children()}
    for hook in weight_hooks(module).values():
        if isinstance(hook, prune.BasePruningMethod):
            name, weight = hook._tensor_name, hook.apply_mask(module)
        elif isinstance(hook, SpectralNorm):
            name, weight = hook.name, hook.compute_weight(module, do_power_iteration=False)
        else:
            name, weight = hook.name, hook.compute_weight(module)
        if not all(each in module._parameters | module._buffers for each in _sources(hook)):
            raise _CannotFold("one method works on the result of another")
        weights[name] = weight
    return weights


def _sources(hook: WeightHook) -> list[str]:
    """The parameters and buffers that a hook makes its weight of."""
    if isinstance(hook, prune.BasePruningMethod):
        return [f"{hook._tensor_name}_{suffix}" for suffix in ("orig", "mask")]
    suffixes = ("orig", "u", "v") if isinstance(hook, SpectralNorm) else ("g", "v")
    return [f"{hook.name}_{suffix}" for suffix in suffixes]
