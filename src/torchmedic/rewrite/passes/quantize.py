"""Put linear layers and dense convs on the int8 and bfloat16 kernels."""

from torchmedic.catalog.knobs.quantize import FLOAT32
from torchmedic.core.errors import Unavailable
from torchmedic.core.records import Value
from torchmedic.rewrite.layers import no_layers, swap_layers
from torchmedic.rewrite.passes.kernels import require_native
from torchmedic.rewrite.plan import Plan
from torchmedic.rewrite.precision import can_quantize, kernel_for
from torchmedic.rewrite.structure import ancestors


def rewrite(plan: Plan, value: Value) -> None:
    require_native(plan)
    for module in swap_layers(plan, accept=lambda layer: can_quantize(plan, layer)):
        plan.precisions[module] = _precision(plan, plan.names[module], str(value))
        if kind := kernel_for(module, plan.precisions[module]):
            plan.kinds[module] = kind
    if not plan.precisions:
        raise no_layers(plan, "the model has no float32 linear layer or dense conv to quantise")
    if set(plan.precisions.values()) == {FLOAT32}:
        raise Unavailable("the recipe keeps every layer in float32")


def _precision(plan: Plan, name: str, default: str) -> str:
    """What the recipe says of this layer, or of the nearest module above it."""
    stated = (plan.hint(above, "precision") for above in (name, *ancestors(name)))
    return next(filter(None, stated), default)
