"""What a variant must give for one input, as the user's untouched model gave it."""

import hashlib
import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.calls.difference import Flat, floor, is_discrete, largest
from torchmedic.calls.generators import Generators, seed_all
from torchmedic.calls.layout import dimension_order
from torchmedic.calls.trees import tensors
from torchmedic.records.protocol.verify import Agreement, OutputSummary
from torchmedic.worker.call import Call
from torchmedic.worker.load.padded_outputs import output_masks
from torchmedic.worker.repeatable import run_once

_SAMPLED = 64


@dataclass(frozen=True)
class Expected:
    outputs: Flat
    allowed: float
    masks: dict[str, Tensor]
    # What a drop-in replacement must keep besides the values; None where that is not asked.
    types: list[str] | None = None
    layouts: list[list[int]] | None = None
    random: bool = False
    # What a second reference said of `outputs`; None if none was asked.
    agreement: Agreement | None = None
    # Of a generation: the original's logits at each step, which steer every other model.
    steps: list[Tensor] = field(default_factory=list)

    def save(self, path: str) -> None:
        torch.save(vars(self), path)

    @staticmethod
    def load(path: str) -> "Expected":
        return Expected(**torch.load(path, weights_only=True))


def types_of(output: Any) -> list[str]:
    parts = [f"{t.dtype} {t.layout}".replace("torch.", "") for t in tensors(output)]
    return [type(output).__name__, *(part.removesuffix(" strided") for part in parts)]


def layouts_of(output: Any) -> list[list[int]]:
    return [dimension_order(tensor) for tensor in tensors(output) if not tensor.is_nested]


def ask_original(
    model: nn.Module, call: Call, dtype: torch.dtype, padding_id: int | None = None
) -> Expected:
    seed_all()
    generators = Generators()
    with torch.inference_mode():
        output, values = run_once(model, call)
    masks = output_masks(values, model, call, padding_id)
    types, layouts = types_of(output), layouts_of(output)
    return Expected(values, floor(dtype), masks, types, layouts, random=generators.drawn())


def summarise_outputs(expected: Expected) -> dict[str, OutputSummary]:
    summaries = {}
    for path, value in expected.outputs:
        if not isinstance(value, Tensor):
            continue
        values = value.contiguous()
        if path in expected.masks:
            values = values.masked_select(~expected.masks[path])
        values = values.flatten()
        if not is_discrete(values) and not values.isfinite().all():
            values = values[values.isfinite()]
        uniform = bool((values == values[:1]).all())
        # A constant is the same answer at any size.
        distinct = values[:1] if uniform else values
        checksum = hashlib.sha256(distinct.resolve_conj().view(torch.uint8).numpy().data)
        summaries[path] = OutputSummary(
            not is_discrete(value), not values.numel(), uniform, checksum.hexdigest()
        )
        if values.is_floating_point() and values.numel():
            sample = values[:: math.ceil(values.numel() / _SAMPLED)].tolist()
            summaries[path] = replace(summaries[path], scale=largest(values), sample=sample)
    return summaries
