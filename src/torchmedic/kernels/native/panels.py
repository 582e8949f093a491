"""Weights in panels of output channels, the form in which csrc/product.h takes them."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmedic.kernels.native.build import InstructionSet


def _padded(channels: int, instructions: InstructionSet) -> int:
    return channels + -channels % instructions.lanes


def pack(
    weight: Tensor,
    instructions: InstructionSet,
    groups: int = 1,
    transform: Callable[[Tensor], Tensor] = lambda panel: panel,
) -> Tensor:
    """From [output channel, ...] to a flat [group][panel][...][panel width].

    `transform` is applied to each panel's channels first. Going panel by panel keeps the copies
    in the cache, and makes no second temporary of the weight's size.
    """
    depth = transform(weight[:1]).numel()
    group_width = _padded(len(weight) // groups, instructions)
    packed = weight.new_empty(groups, group_width * depth)
    for source, target in zip(weight.chunk(groups), packed, strict=True):
        parts = source.split(instructions.panel)
        for part, panel in zip(parts, target.split(instructions.panel * depth), strict=True):
            rows = transform(part).reshape(len(part), depth)
            spare = _padded(len(part), instructions) - len(part)
            panel.view(depth, -1).copy_((F.pad(rows, (0, 0, 0, spare)) if spare else rows).T)
    return packed


def unpack(packed: Tensor, instructions: InstructionSet, shape: Sequence[int]) -> Tensor:
    """The inverse of `pack`, for a weight that had `shape` after any transform."""
    group_channels = shape[0] // len(packed)
    depth = packed.shape[1] // _padded(group_channels, instructions)
    groups = []
    for group in packed:
        panels = [panel.view(depth, -1).T for panel in group.split(instructions.panel * depth)]
        groups.append(torch.cat(panels)[:group_channels])
    return torch.cat(groups).view(*shape)
