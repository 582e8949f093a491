"""Checks each quantised layer against exact arithmetic on its own rounded numbers.

What rounding loses is for the tolerance or the metric to judge. Neither may excuse a faulty kernel.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.calls.difference import difference, flatten, floor, largest
from torchmedic.core.faults import Fault
from torchmedic.kernels.native.quantized import QuantizedKernel
from torchmedic.kernels.operation import add_and_activate
from torchmedic.runtime.native.stretches import layer_by_layer
from torchmedic.runtime.tuning import plan_of
from torchmedic.worker.hooks import replaced
from torchmedic.worker.load.requests import Call
from torchmedic.worker.repeatable import buffers_kept

# In a generation these are the prompt and the first step. Later steps only repeat that.
_CHECKED_CALLS = 2


@dataclass
class _Watch:
    """Stands in for the `run` of one layer's kernel."""

    name: str
    module: nn.Module
    kernel: QuantizedKernel
    own_run: Callable[..., Tensor | None]
    calls: int = 0
    faults: list[Fault] = field(default_factory=list)

    def __call__(self, x: Tensor, residual: Any = None, *options: Any) -> Tensor | None:
        self.calls += 1
        if self.calls > _CHECKED_CALLS or self.faults:
            return self.own_run(x, residual, *options)
        # The kernel may write its output over the residual.
        added = None if residual is None else residual.to(torch.float64, copy=True)
        output = self.own_run(x, residual, *options)
        if output is not None:
            self._compare(output, self.kernel.exact_product(x), added)
        return output

    def _compare(self, output: Tensor, product: Tensor, residual: Tensor | None) -> None:
        product_size = largest(product)
        expected = add_and_activate(product, residual, self.kernel.activation)
        allowed, size = floor(torch.float32), largest(expected)
        if product_size > size > 0:
            # float32 has rounded the sums, however little of them the activation lets through.
            allowed *= product_size / size
        found = difference(flatten(output), flatten(expected), allowed)
        if found.exceeds(allowed):
            kind = type(self.module).__name__
            details: dict[str, Any] = {"call": self.calls, "kernel": self.kernel.name}
            self.faults.append(Fault(self.name, kind, found, allowed, quantized=True, **details))


def check_quantized_layers(model: nn.Module, call: Call) -> list[Fault]:
    """The layers whose kernels are faulty on this call. `model` must have run on it before."""
    plan = plan_of(model)
    watches = [
        _Watch(layer.name, layer.module, layer.kernel, layer.kernel.run)
        for layer in (plan.packed_layers() if plan else ())
        if isinstance(layer.kernel, QuantizedKernel)
    ]
    if not watches:
        return []
    with ExitStack() as stack, layer_by_layer(), buffers_kept(model):
        for watch in watches:
            stack.enter_context(replaced(vars(watch.kernel), "run", watch))
        call.to(model)
    return [fault for watch in watches for fault in watch.faults]
