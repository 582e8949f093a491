"""Embedding tables in 8 bits, where a recipe asks for that. Only a copy of a model is converted."""

import torch
from torch import Tensor, nn

from torchmedic.core.errors import TorchmedicError
from torchmedic.records.run import Variant
from torchmedic.runtime.knobs.dtype import refuse_saving

# The executor reads unsigned bytes.
_ZERO, _STEPS = 128, 127
# Rows are rounded so many at a time, so that no second table of floats is made.
_PART_ROWS = 4096


class NarrowEmbedding(nn.Embedding):
    """It has a scale for each row, and no parameter."""

    rows: Tensor
    scales: Tensor

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return (self.rows.to(self.scales.dtype) - _ZERO) * self.scales

    def forward(self, input: Tensor) -> Tensor:
        rows, scales = (nn.functional.embedding(input, each) for each in (self.rows, self.scales))
        return (rows.to(scales.dtype) - _ZERO) * scales


def narrow_tables(model: nn.Module, variant: Variant) -> None:
    if variant.knobs.get("quantize", "off") == "off":
        return
    for name, hints in variant.layers.items():
        module = model.get_submodule(name)
        if hints.get("precision") != "int8" or not isinstance(module, nn.Embedding):
            continue
        weight = module.weight
        holders = sum(each is weight for _, each in model.named_parameters(remove_duplicate=False))
        if type(module) is not nn.Embedding or module.max_norm is not None or holders != 1:
            raise TorchmedicError(
                f"the table '{name}' cannot be in int8",
                "that takes a plain nn.Embedding with no max_norm, whose weight is not tied",
            )
        _narrow(module, weight.detach())
        refuse_saving(model)


def _narrow(module: nn.Module, weight: Tensor) -> None:
    scales = torch.linalg.vector_norm(weight, torch.inf, dim=1, keepdim=True) / _STEPS
    rows = torch.empty(weight.shape, dtype=torch.uint8)
    for part, scale, target in zip(
        *(t.split(_PART_ROWS) for t in (weight, scales, rows)), strict=True
    ):
        steps = (part.float() / scale).nan_to_num(0).round().clamp(-_STEPS, _STEPS)
        target.copy_(steps + _ZERO)
    del module.weight
    module.register_buffer("rows", rows)
    module.register_buffer("scales", scales)
    module.__class__ = NarrowEmbedding
