"""Calls the model on new tokens, without preparing all of its arguments again."""

from typing import Any

import torch
from torch import Tensor


class Steps:
    def __init__(self, model: Any, input_ids: Tensor, model_kwargs: dict[str, Any]) -> None:
        """The cache in `model_kwargs` holds all of `input_ids` but the last."""
        self.model = model
        self.inputs = model.prepare_inputs_for_generation(
            input_ids, next_sequence_length=1, **model_kwargs
        )
        prefix = "decoder_" if model.config.is_encoder_decoder else ""
        self.growing = [prefix + name for name in ("input_ids", "position_ids", "attention_mask")]
        # The number of tokens that the model has been given here.
        self.taken = 0

    def next_logits(self, input_ids: Tensor) -> Tensor:
        return self.run(input_ids[:, -1:].clone(memory_format=torch.contiguous_format))[:, -1]

    def run(self, tokens: Tensor) -> Tensor:
        """The logits after each of `tokens`."""
        ids_key, positions_key, mask_key = self.growing
        inputs, count = {**self.inputs, ids_key: tokens}, tokens.shape[1]
        if (first := inputs.get(positions_key)) is not None:
            offsets = torch.arange(self.taken, self.taken + count, dtype=first.dtype)
            inputs[positions_key] = first + offsets
        if (mask := inputs.get(mask_key)) is not None:
            ones = mask.new_ones(len(mask), self.taken + count - 1)
            inputs[mask_key] = torch.cat([mask, ones], dim=-1)
        if count > 1:
            inputs.pop("logits_to_keep", None)
        outputs = self.model(**inputs, return_dict=True)
        self.taken += count
        if "cache" in outputs:
            self.inputs["cache"] = outputs["cache"]
        logits: Tensor = outputs.logits
        return logits
