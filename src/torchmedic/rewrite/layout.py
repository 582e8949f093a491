"""The channels-last layout, and the places where a model must get the contiguous one back."""

from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.rewrite.nested import map_tensors
from torchmedic.rewrite.plan import Plan

FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def is_channels_last(tensor: Tensor) -> bool:
    """True only where it makes a difference: with one channel, the two layouts are the same."""
    dense = tensor.layout == torch.strided and tensor.dim() in FORMATS
    return dense and not tensor.is_contiguous() and tensor.movedim(1, -1).is_contiguous()


def _contiguous(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided or tensor.dim() < 3:
        return tensor
    # The view also resets the strides of size-1 dimensions, from which torch guesses the layout.
    return tensor.contiguous().view(-1).view(tensor.shape)


def _contiguous_input(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return map_tensors(_contiguous, (args, kwargs))


def _contiguous_output(module: nn.Module, args: Any, output: Any) -> Any:
    return map_tensors(_contiguous, output)


def add_exceptions(plan: Plan) -> None:
    """Hook the layers that the recipe exempts. Rewrites pass over a hooked layer."""
    if plan.knobs.get("layout", "contiguous") == "contiguous":
        return
    for name, layer in plan.layers.items():
        module = plan.root.get_submodule(name)
        if not layer.get("rewrite", True):
            module.register_forward_pre_hook(_contiguous_input, with_kwargs=True)
        if "output" in layer:
            module.register_forward_hook(_contiguous_output)


def dimension_order(tensor: Tensor) -> list[int]:
    """The dimensions from the outermost in memory to the innermost."""
    dims = list(range(tensor.dim()))
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return dims
    return sorted(dims, key=lambda dim: -tensor.stride()[dim])


def in_order(tensor: Tensor, order: list[int]) -> Tensor:
    if tensor.layout != torch.strided or dimension_order(tensor) == order:
        return tensor
    return tensor.permute(order).contiguous().permute([order.index(d) for d in range(len(order))])
