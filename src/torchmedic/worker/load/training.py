"""A request in training: forward and backward."""

from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.core.errors import Unavailable
from torchmedic.rewrite.nested import map_tensors, tensors


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_() if tensor.is_floating_point() else tensor


def _seed(output: Tensor) -> Tensor:
    """In the output's own layout, as the next layer would hand it back."""
    if output.is_mkldnn:
        return torch.randn(output.shape, dtype=output.dtype).to_mkldnn()
    return torch.randn_like(output)


class TrainingStep(nn.Module):
    """Computes the gradients of the inputs and the weights, and keeps none of them."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        # The outputs' gradients are made once a shape, which keeps them out of later calls' time.
        self._seeds: list[Tensor] = []
        # torch imports SymPy on its first backward pass, which would count as the model's growth.
        with torch.enable_grad():
            one = torch.ones(1, requires_grad=True)
            torch.autograd.grad(2 * one, one, torch.ones(1))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_tensors(_leaf, (args, kwargs))
        output = self.model(*args, **kwargs)
        ends = [tensor for tensor in tensors(output) if tensor.requires_grad]
        if not ends:
            raise Unavailable("no output has a gradient, so there is nothing to train")
        if [seed.shape for seed in self._seeds] != [end.shape for end in ends]:
            self._seeds = [_seed(end) for end in ends]
        inputs = [tensor for tensor in tensors((args, kwargs)) if tensor.requires_grad]
        torch.autograd.grad(ends, inputs + self._weights, self._seeds, allow_unused=True)
        return output
