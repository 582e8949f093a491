"""Runs a recipe's passes on a model, and installs what they asked for."""

import functools
from collections.abc import Sequence

import torch
from torch import nn

from torchmedic.catalog.knobs import active
from torchmedic.core.errors import TorchmedicError, Unavailable
from torchmedic.records.run import Variant
from torchmedic.runtime.blocks import TraceSummary, make_block
from torchmedic.runtime.calls import Stats
from torchmedic.runtime.copying import faithful_copy, shares_storage
from torchmedic.runtime.entry import Supervisor
from torchmedic.runtime.forward import Forward, Method
from torchmedic.runtime.layers import LayerForward
from torchmedic.runtime.layout_leaks import python_may_leak
from torchmedic.runtime.passes import find_pass
from torchmedic.runtime.plan import Plan
from torchmedic.runtime.protection import protect
from torchmedic.runtime.structure import float_dtype, set_eval
from torchmedic.runtime.undo import Undo
from torchmedic.runtime.verified import Tied, VerifiedInputs

# The attribute of a tuned model that holds its plan.
_PLAN = "_torchmedic_plan"


def tune(
    model: nn.Module,
    variant: Variant,
    inputs: Sequence[str] = (),
    tied: Tied = (),
    inplace: bool = False,
    supervisor: Supervisor | None = None,
) -> nn.Module:
    """What `apply` returns. Raises `Unavailable` if `model` cannot be copied faithfully.

    With a `supervisor`, the model stays in the mode that it is in.
    """
    if any(plan_of(m) or isinstance(vars(m).get("forward"), Forward) for m in model.modules()):
        raise TorchmedicError(
            "the model, or a part of it, has been through torchmedic.apply() already",
            "apply the recipe to the original model",
        )
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        root = model if inplace else faithful_copy(model)
        if supervisor is None:
            root = set_eval(root)
        plan = Plan(root, variant, VerifiedInputs(inputs, tied), inplace)
        plan.entry.supervisor = supervisor
        if not inplace:
            for weight in shares_storage(model):
                plan.entry.original.writes_to(weight)
            _rewrite(plan)
            return root
        plan.undo = Undo(root)
        try:
            _rewrite(plan)
        except BaseException:
            plan.undo.restore()
            raise
        plan.undo.seal()
        return root


def plan_of(model: nn.Module) -> Plan | None:
    plan: Plan | None = vars(model).get(_PLAN)
    return plan


def restore(model: nn.Module) -> None:
    """Give a model that was tuned in place its own layers back. Any other stays as it is."""
    plan = plan_of(model)
    if plan and plan.undo:
        plan.undo.restore()


def stats(model: nn.Module) -> Stats:
    """How many calls of a model from `apply` ran as the recipe says, and how many fell back."""
    plan = plan_of(model) if isinstance(model, nn.Module) else None
    if plan is None:
        raise TorchmedicError(
            "stats() takes a model that torchmedic.apply() has tuned, and this one is not"
        )
    return plan.entry.calls.stats()


def run_passes(plan: Plan) -> None:
    for name, value in active(plan.knobs, process=False).items():
        try:
            find_pass(name)(plan, value)
        except Unavailable as error:
            plan.skipped[name] = f"{error.message} ({error.hint})" if error.hint else error.message


def _rewrite(plan: Plan) -> None:
    dtype = float_dtype(plan.root)
    for weight in plan.root.parameters():
        if weight.requires_grad and weight.is_leaf:
            weight.requires_grad_(False)
    run_passes(plan)
    forwards = _install_forwards(plan)
    if plan.graph_passes:
        _install_blocks(plan, forwards)
    _install_layers(plan, forwards)
    vars(plan.root)[_PLAN] = plan
    if plan.entry.supervisor:
        plan.entry.supervisor.protect()
    else:
        protect(plan, dtype)
    if plan.outermost:
        plan.wrap(plan.root, plan.outermost)
    for module, wrappers in plan.wrappers.items():
        for wrap in wrappers if module in forwards else ():
            forwards[module].run = wrap(forwards[module].run)
    plan.wrappers, plan.outermost = {}, None


def _install_forwards(plan: Plan) -> dict[nn.Module, Forward]:
    forwards = {}
    for module in plan.names:
        if isinstance(module, torch.jit.ScriptModule):
            # Looking the compiled method up stores it on the instance.
            has_forward = module not in plan.inside_builtin and hasattr(module, "forward")
        else:
            has_forward = "forward" in vars(module) or type(module).forward is not nn.Module.forward
        if has_forward:
            forward = forwards[module] = Forward(module, plan.entry, is_root=module is plan.root)
            if plan.hides_layout and python_may_leak(module):
                forward.run = functools.partial(plan.entry.run_on_contiguous, forward.run)
            vars(module)["forward"] = forward
    for name in plan.entry_methods:
        vars(plan.root)[name] = Method(plan.root, name, plan.entry)
    return forwards


def _install_blocks(plan: Plan, forwards: dict[nn.Module, Forward]) -> None:
    summary = TraceSummary()
    for module, forward in forwards.items():
        if forward.own is None:
            forward.run = make_block(plan, module, forward.run, summary) or forward.run
    for knob, message in plan.idle_messages.items():
        if not summary.changes[knob]:
            innermost = max(plan.unfused, key=lambda name: name.count("."), default=None)
            cause = ""
            if innermost is not None:
                cause = f" (in {innermost or 'the model'}, {plan.unfused[innermost]})"
            plan.skipped[knob] = f"{message} in a part of the model that can be traced{cause}"


def _install_layers(plan: Plan, forwards: dict[nn.Module, Forward]) -> None:
    """A layer in a fused group builds a kernel of its own only if it is ever called alone."""
    wanted = [layer for layers in plan.packed.values() for layer in layers]
    fused = {layer.module for layer in wanted}
    for module, forward in forwards.items():
        if module in plan.swapped:
            forward.run = alone = LayerForward(plan, module, forward.run)
            if alone.layer and module not in fused:
                wanted.append(alone.layer)
    for layer in wanted:
        layer.build()
