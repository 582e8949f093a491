"""A request in training: forward and backward."""

import functools
import time
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.calls.trees import map_tensors, tensors
from torchmedic.core.errors import TorchmedicError, Unavailable
from torchmedic.worker.call import Call


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_() if tensor.is_floating_point() else tensor


def _seed(output: Tensor) -> Tensor:
    """In the output's own layout, as the next layer would hand it back."""
    if output.is_mkldnn:
        return torch.randn(output.shape, dtype=output.dtype).to_mkldnn()
    return torch.randn_like(output)


class TrainingStep(nn.Module):
    """Computes the gradients of the weights, and keeps none of them.

    It has each of the model's entry `methods`. Without `of_inputs`, the inputs get gradients only
    if no weight does, so that the backward pass stops where a frozen part of the model begins.
    """

    def __init__(
        self, model: nn.Module, methods: Collection[str] = (), of_inputs: bool = True
    ) -> None:
        super().__init__()
        self.model = model
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._of_inputs = of_inputs or not self._weights
        for method in set(methods) - {"forward"}:
            setattr(self, method, functools.partial(self._step, method))
        # The outputs' gradients are made once a shape, which keeps them out of later calls' time.
        self._seeds: list[Tensor] = []
        # torch imports SymPy on its first backward pass, which would count as the model's growth.
        with torch.enable_grad():
            one = torch.ones(1, requires_grad=True)
            torch.autograd.grad(2 * one, one, torch.ones(1))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("forward", *args, **kwargs)

    def _step(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        if self._of_inputs:
            args, kwargs = map_tensors(_leaf, (args, kwargs))
        output = Call(args, kwargs, method).to(self.model)
        ends = [tensor for tensor in tensors(output) if tensor.requires_grad]
        if not ends:
            raise Unavailable("no output has a gradient, so there is nothing to train")
        if [seed.shape for seed in self._seeds] != [end.shape for end in ends]:
            self._seeds = [_seed(end) for end in ends]
        inputs = [tensor for tensor in tensors((args, kwargs)) if tensor.requires_grad]
        torch.autograd.grad(ends, inputs + self._weights, self._seeds, allow_unused=True)
        return output


def time_step(model: nn.Module, call: Call) -> float:
    """The seconds of one forward and backward pass, after a first that builds the kernels."""
    step = TrainingStep(model, [call.method], of_inputs=False)
    try:
        with torch.enable_grad():
            call.copy().to(step)
            start = time.perf_counter()
            call.copy().to(step)
    except (Unavailable, RuntimeError) as error:
        raise TorchmedicError(f"the model cannot take a training step: {error}") from error
    return time.perf_counter() - start
