"""Run convs on channels-last or on blocked tensors."""

from torch import nn

from torchmedic.core.errors import Unavailable
from torchmedic.core.records import Value
from torchmedic.rewrite import blocked
from torchmedic.rewrite.layers import CONVS, Conv, lower
from torchmedic.rewrite.layout import FORMATS
from torchmedic.rewrite.plan import Plan


def rewrite(plan: Plan, value: Value) -> None:
    if value == "blocked":
        blocked.convert(plan)
    else:
        to_channels_last(plan)


def to_channels_last(plan: Plan) -> None:
    """Convert conv weights. Such a conv gives channels-last output whatever its input."""
    converted = 0
    for name, module in list(plan.root.named_modules()):
        if type(module) is nn.Conv1d and (layer := lower(plan, name)):
            plan.replace(name, module := layer)
        if isinstance(module, Conv):
            module.contiguous_output = False
            if not module.prepacked:
                module.stored = module.stored.to(memory_format=FORMATS[module.stored.dim()])
            converted += 1
        elif _has_conv_weight(module) and not plan.left_alone(name):
            weight = module.get_parameter("weight")
            weight.data = weight.data.to(memory_format=FORMATS[weight.dim()])
            converted += 1
    if not converted:
        raise Unavailable("the model has no conv layer to convert")


def _has_conv_weight(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    convs = (*CONVS, nn.ConvTranspose2d, nn.ConvTranspose3d)
    return isinstance(module, convs) and weight is not None and weight.dim() in FORMATS
