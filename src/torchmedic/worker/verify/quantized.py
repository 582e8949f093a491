"""Checks each quantised layer against exact arithmetic on its own rounded numbers.

What rounding loses is for the tolerance or the metric to judge. Neither may excuse a faulty kernel.
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.calls.difference import difference, flatten, floor, largest
from torchmedic.core.faults import Fault
from torchmedic.graph.passes.kernels import Layer
from torchmedic.kernels.native.quantized import QuantizedKernel
from torchmedic.kernels.operation import Activation
from torchmedic.runtime.model import runtime_of
from torchmedic.worker.call import Call
from torchmedic.worker.repeatable import buffers_kept
from torchmedic.worker.settling import versions_for

# In a generation these are the prompt and the first step. Later steps only repeat that.
_CHECKED_CALLS = 2


def _activated(x: Tensor, activation: Activation | None) -> Tensor:
    if activation is None:
        return x
    options = {"approximate": activation.algorithm} if activation.algorithm else {}
    return getattr(torch.ops.aten, activation.name)(x, *activation.scalars, **options)  # type: ignore[no-any-return]


def check_quantized_layers(model: nn.Module, call: Call) -> list[Fault]:
    """The layers whose kernels are faulty on this call, as the executor runs them."""
    runtime = runtime_of(model)
    if runtime is None or not runtime.context.options.precision:
        return []
    calls, faults = Counter[str](), dict[str, Fault]()

    def compare(
        layer: Layer,
        activation: Activation | None,
        x: Tensor,
        residual: Tensor | None,
        output: Tensor,
    ) -> None:
        calls[layer.name] += 1
        if not isinstance(layer.kernel, QuantizedKernel) or calls[layer.name] > _CHECKED_CALLS:
            return
        product = layer.kernel.exact_product(x)
        expected = _activated(product if residual is None else product + residual, activation)
        allowed, size = floor(torch.float32), largest(expected)
        if largest(product) > size > 0:
            # float32 has rounded the sums, however little of them the activation lets through.
            allowed *= largest(product) / size
        found = difference(flatten(output), flatten(expected), allowed)
        if found.exceeds(allowed):
            kind = type(model.get_submodule(layer.name)).__name__
            details: dict[str, Any] = {"call": calls[layer.name], "kernel": layer.kernel.name}
            faults.setdefault(
                layer.name, Fault(layer.name, kind, found, allowed, quantized=True, **details)
            )

    with buffers_kept(model):
        versions_for(model, call)
        runtime.lower_again(runtime.context.options, compare)
        try:
            with torch.inference_mode():
                call.to(model)
        finally:
            runtime.lower_again(runtime.context.options)
    return list(faults.values())
