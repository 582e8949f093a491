"""Put linear layers and dense convs on the int8 and bfloat16 kernels."""

from torch import nn

from torchmedic.catalog.knobs.quantize import FLOAT32
from torchmedic.core.errors import Unavailable
from torchmedic.records.run import Value
from torchmedic.runtime.layers import no_layers, swap_layers
from torchmedic.runtime.passes.fastpath import keep_off_the_fast_path
from torchmedic.runtime.passes.kernels import require_native
from torchmedic.runtime.plan import Plan
from torchmedic.runtime.precision import can_quantize, kernel_for
from torchmedic.runtime.structure import ancestors


def rewrite(plan: Plan, value: Value) -> None:
    require_native(plan)
    feed_forward = _open_transformer_layers(plan)
    for module in swap_layers(plan, accept=lambda layer: can_quantize(plan, layer)):
        plan.precisions[module] = _precision(plan, plan.names[module], str(value))
        if kind := kernel_for(module, plan.precisions[module]):
            plan.kinds[module] = kind
    for layer, linears in feed_forward.items():
        if type(layer) is nn.TransformerEncoderLayer and not plan.kinds.keys().isdisjoint(linears):
            keep_off_the_fast_path(plan, layer)
    if not plan.precisions:
        raise no_layers(plan, "the model has no float32 linear layer or dense conv to quantise")
    if set(plan.precisions.values()) == {FLOAT32}:
        raise Unavailable("the recipe keeps every layer in float32")


def _open_transformer_layers(plan: Plan) -> dict[nn.Module, set[nn.Module]]:
    """Off their fast path, torch.nn's transformer layers do call their two feed-forward layers."""
    opened: dict[nn.Module, set[nn.Module]] = {}
    for module in plan.names:
        if type(module) in (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer):
            opened[module] = {module.get_submodule(name) for name in ("linear1", "linear2")}
            plan.inside_builtin -= opened[module]
        if type(module) is nn.TransformerEncoderLayer:
            # With a padding mask the fast path gives other answers, so such calls stay on it.
            plan.keeps_weight |= opened[module]
    return opened


def _precision(plan: Plan, name: str, default: str) -> str:
    """What the recipe says of this layer, or of the nearest module above it."""
    stated = (plan.hint(above, "precision") for above in (name, *ancestors(name)))
    return next(filter(None, stated), default)
