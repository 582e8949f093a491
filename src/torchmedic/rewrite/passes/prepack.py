"""Reorder each conv and linear weight once, for the shape that its layer sees."""

from torchmedic.core.errors import Unavailable
from torchmedic.core.records import Value
from torchmedic.rewrite import private
from torchmedic.rewrite.layers import Layer, Linear, lower
from torchmedic.rewrite.plan import Plan


def rewrite(plan: Plan, value: Value) -> None:
    private.require_onednn(plan.knobs.get("onednn"))
    for name in [name for name, _ in plan.root.named_modules()]:
        layer = lower(plan, name)
        if layer and layer.kernel != "torch":
            plan.replace(name, layer)
    layers = [m for m in plan.root.modules() if isinstance(m, Layer) and m.kernel != "torch"]
    if not layers:
        raise Unavailable("the model has no conv or linear layer that oneDNN can pack here")
    for layer in layers:
        # The blocked layout packs its convs in a format of its own.
        if not layer.prepacked and (
            plan.knobs.get("layout") != "blocked" or isinstance(layer, Linear)
        ):
            layer.prepack()
