"""The precision that each layer computes in, under the knob `quantize`."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.catalog.knobs.quantize import FLOAT32, PRECISIONS
from torchmedic.kernels.native.quantized import CONV_KERNELS, LINEAR_KERNELS, QuantizedKernel
from torchmedic.kernels.operation import Operation
from torchmedic.runtime import placeholder
from torchmedic.runtime.finite import has_finite_weights
from torchmedic.runtime.packed import conv_geometry
from torchmedic.runtime.plan import Plan
from torchmedic.runtime.structure import outputs_first

# With fewer, as in a network's first conv, int8 loses much and gains nothing.
_MIN_CONV_CHANNELS = 8


def kernel_for(module: Any, precision: str) -> type[QuantizedKernel] | None:
    """None for float32, where the other knobs choose the kernel."""
    if precision == FLOAT32:
        return None
    return (LINEAR_KERNELS if module.weight.dim() == 2 else CONV_KERNELS)[precision]


def can_quantize(plan: Plan, module: Any) -> bool:
    if module in plan.kinds:
        return False
    weight, geometry = outputs_first(module, module.weight.detach()), None
    if weight.dim() > 2:
        if module.in_channels < _MIN_CONV_CHANNELS:
            return False
        geometry, _ = conv_geometry(module)
        weight = weight.unsqueeze(2) if weight.dim() == 3 else weight
    kind = kernel_for(module, PRECISIONS[0])
    assert kind is not None
    # No integer stands for a NaN or an infinity.
    return kind.supports(Operation(weight, module.bias, geometry)) and has_finite_weights(module)


def precisions(plan: Plan) -> dict[str, str]:
    """Of each layer that can be quantised, by its name."""
    return {plan.names[module]: precision for module, precision in plan.precisions.items()}


def set_precision(plan: Plan, name: str, precision: str) -> None:
    """Pack one of those layers anew. The original model must be alive, for its float weights."""
    module = plan.root.get_submodule(name)
    if plan.precisions[module] == precision:
        return
    plan.precisions[module] = precision
    plan.kinds.pop(module, None)
    if kind := kernel_for(module, precision):
        plan.kinds[module] = kind
    for layer in plan.packed.get(module, []):
        layer.options = dataclasses.replace(layer.options, kind=kind)
        if layer.is_built:
            layer.use(kind)


def weight_bytes(plan: Plan) -> int:
    """The memory that the tuned model holds for its weights, packed or not."""
    held: list[Tensor] = [p for p in plan.root.parameters() if type(p) is nn.Parameter]
    total = 0
    for layer in plan.packed_layers():
        packed = getattr(layer.kernel, "packed", None)
        if isinstance(packed, Tensor):
            held.append(packed)
        elif isinstance(layer.module.weight, placeholder.Placeholder):
            # Other kernels hide their packed weights, which are about the size of the dense ones.
            total += layer.module.weight.numel() * layer.module.weight.element_size()
    # A kernel may hold the model's own weight.
    dense = {tensor.data_ptr(): tensor.nbytes for tensor in held if tensor.layout == torch.strided}
    return total + sum(dense.values())
