"""Calls the model on new tokens, without preparing all of its arguments again."""

import sys
from typing import Any

import torch
from torch import Tensor

from torchmedic.runtime.context import ModuleCall, thread
from torchmedic.runtime.generation.replay import Replay, is_direct
from torchmedic.runtime.model import runtime_of


class Steps:
    def __init__(
        self, model: Any, input_ids: Tensor, model_kwargs: dict[str, Any], is_private: bool
    ) -> None:
        """The cache in `model_kwargs` holds all of `input_ids` but the last.

        Steps are private if none of the program's code runs between them. Whoever reads the cache
        must then `settle` first.
        """
        self.model, self.is_private = model, is_private
        self.inputs = model.prepare_inputs_for_generation(
            input_ids, next_sequence_length=1, **model_kwargs
        )
        prefix = "decoder_" if model.config.is_encoder_decoder else ""
        self.growing = [prefix + name for name in ("input_ids", "position_ids", "attention_mask")]
        # The number of tokens that the model has been given here.
        self.taken = 0
        self._replay: Replay | None = None
        runtime = runtime_of(model)
        self._runtime = (
            runtime if is_private and runtime and runtime.context.policy.rechecks else None
        )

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
        logits = self._replay.step(inputs) if self._replay and count == 1 else None
        if logits is None:
            self.settle()
            logits = self._call(inputs, may_replay=count == 1)
        self.taken += count
        return logits

    def settle(self) -> None:
        if self._replay:
            self._replay.settle()
            self._replay = None

    def _call(self, inputs: dict[str, Any], may_replay: bool) -> Tensor:
        runtime, replays, here = self._runtime, list[Replay](), sys._getframe()

        def listen(call: ModuleCall, *served: Any) -> None:
            if runtime and is_direct(runtime, call, here):
                replays.append(Replay(runtime, *served))

        try:
            thread.listener = listen if runtime and may_replay else None
            outputs = self.model(**inputs, return_dict=True)
        finally:
            thread.listener = here = None  # type: ignore[assignment]
        logits: Tensor = outputs.logits
        self.inputs["cache"] = outputs.get("cache", inputs["cache"])
        if replays and self.inputs["cache"] is inputs["cache"]:
            given = [name for name in self.growing if inputs.get(name) is not None]
            self._replay = replays[0] if replays[0].connect(inputs, given, logits) else None
        return logits
