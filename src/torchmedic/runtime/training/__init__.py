"""The rewrite of a model that trains.

It changes how activations lie in memory and how the CPU treats subnormal numbers, and nothing
else. Parameters, buffers and gradients stay as they are, so optimizers and checkpoints see an
ordinary model.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.catalog.knobs import active, get_knob
from torchmedic.core.errors import TorchmedicError, Unavailable
from torchmedic.records.run import Variant
from torchmedic.runtime.denormals import flush_denormals, require_flush
from torchmedic.runtime.entry import ModelEntry, Run
from torchmedic.runtime.forward import Forward
from torchmedic.runtime.plan import Plan
from torchmedic.runtime.training.backward import flush_during_backward
from torchmedic.runtime.training.channels_last import to_channels_last
from torchmedic.runtime.training.ordinary import TrainingForward
from torchmedic.runtime.verified import VerifiedInputs


class _TrainingEntry(ModelEntry):
    def call(
        self, run: Run, args: Sequence[Any], kwargs: dict[str, Any], is_root: bool = False
    ) -> Any:
        output = super().call(run, args, kwargs, is_root)
        if flush_denormals in self.contexts:
            flush_during_backward(output)
        return output

    def _check_inputs(self, given: list[Tensor]) -> None:
        """Any input will do, and may require gradients."""


def tune_for_training(model: nn.Module, variant: Variant) -> Plan:
    """Rewrite `model` in place. `skipped` of the result names the knobs that had no effect."""
    if any(isinstance(vars(module).get("forward"), Forward) for module in model.modules()):
        raise TorchmedicError(
            "the model, or a part of it, has been through torchmedic.apply() already",
            "apply the recipe to the original model",
        )
    plan = Plan(model, variant, VerifiedInputs((), ()), inplace=True)
    plan.entry = _TrainingEntry(plan.entry.verified)
    passes = {"layout": to_channels_last, "denormals": _flush}
    for name, value in active(variant.knobs, process=False).items():
        try:
            if not get_knob(name).suits_training(value):
                raise Unavailable("it is for inference, and this model trains")
            passes[name](plan)
        except Unavailable as error:
            plan.skipped[name] = error.message
    if plan.entry.layout or plan.entry.contexts:
        _install_forwards(plan)
    return plan


def _flush(plan: Plan) -> None:
    require_flush()
    plan.entry.contexts.append(flush_denormals)


def _install_forwards(plan: Plan) -> None:
    for module in plan.names:
        if isinstance(module, torch.jit.ScriptModule):
            continue
        if "forward" in vars(module) or type(module).forward is not nn.Module.forward:
            forward = TrainingForward(module, plan.entry, is_root=module is plan.root)
            for wrap in plan.wrappers.get(module, ()):
                forward.run = wrap(forward.run)
            forward.install()
