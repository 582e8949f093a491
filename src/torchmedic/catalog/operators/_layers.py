"""The part of the operator catalogue that needs torch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn


class Function(nn.Module):
    """A function of tensors, with its other arguments fixed."""

    def __init__(self, function: Callable[..., Tensor], **options: Any) -> None:
        super().__init__()
        self.function, self.options = function, options

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs, **self.options)

    def extra_repr(self) -> str:
        options = (f"{name}={value!r}" for name, value in self.options.items())
        return ", ".join([self.function.__name__, *options])


def cat(*inputs: Tensor, dim: int) -> Tensor:
    return torch.cat(inputs, dim)


def index_select(input: Tensor, index: Tensor, dim: int) -> Tensor:
    return input.index_select(dim, index)


def layer(kind: str, **options: Any) -> nn.Module:
    module: nn.Module = getattr(nn, kind)(**options)
    return module


def norm(kind: str, **options: Any) -> nn.Module:
    """With random scales and statistics: at 0 and 1, a kernel that dropped them would pass."""
    module = layer(kind, **options)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(*((0.5, 1.5) if name in ("weight", "running_var") else (-0.5, 0.5)))
    return module


def randn(*shapes: Sequence[int]) -> tuple[Tensor, ...]:
    return tuple(torch.randn(tuple(shape)) for shape in shapes)
