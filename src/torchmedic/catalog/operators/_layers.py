"""The part of the operator catalogue that needs torch."""

from collections.abc import Callable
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


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "cat": cat,
    "index_select": index_select,
    "matmul": torch.matmul,
    "scaled_dot_product_attention": nn.functional.scaled_dot_product_attention,
}


def make(
    kind: str, options: dict[str, Any], shapes: list[list[int]], indices: int
) -> tuple[nn.Module, tuple[Tensor, ...]]:
    """From the fields of a `Layer`."""
    index = [torch.randint(shapes[0][options["dim"]], (indices,))] if indices else []
    if kind in _FUNCTIONS:
        module: nn.Module = Function(_FUNCTIONS[kind], **options)
    else:
        module = getattr(nn, kind)(**options)
    # A norm's scales and statistics start at 0 and 1, where a kernel that dropped them would pass.
    for name, tensor in module.state_dict().items():
        if "Norm" in kind and tensor.is_floating_point():
            tensor.uniform_(*((0.5, 1.5) if name in ("weight", "running_var") else (-0.5, 0.5)))
    return module, (*map(torch.randn, shapes), *index)
