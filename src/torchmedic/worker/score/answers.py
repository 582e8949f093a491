"""Runs a model on one of the user's requests, and gives its output as the metrics take it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.calls.difference import flatten
from torchmedic.calls.generators import seed_all
from torchmedic.calls.trees import tensors
from torchmedic.catalog.metrics import Answer
from torchmedic.worker.call import Call
from torchmedic.worker.load.padded_outputs import output_masks
from torchmedic.worker.repeatable import buffers_kept
from torchmedic.worker.settling import settled
from torchmedic.worker.verify.generation import Generated, Steps, recording, teacher_forced


@dataclass
class Asker:
    """With `follows_tokens`, the answer to a generating call is its logits, and not its text."""

    original: nn.Module
    call: Call
    padding_id: int | None
    follows_tokens: bool

    def ask_original(self) -> tuple[Answer, Steps]:
        """Also gives the steps that a variant must follow, if there are any."""
        steps: Steps = []
        is_followed = self.call.generates and self.follows_tokens
        call = recording(self.call, steps) if is_followed else self.call
        return self._answer(_run(self.original, call), steps), steps

    def ask(self, model: nn.Module, steps: Steps, prepare: Callable[[Call], Call]) -> Answer:
        call = teacher_forced(self.call, steps) if steps else self.call
        return self._answer(settled(model, lambda: _run(model, prepare(call))), steps)

    def _answer(self, output: Any, steps: Steps) -> Answer:
        answer = Answer(self.original, self.call, output, {}, {}, _batch_sizes(self.call))
        if isinstance(output, Generated):
            logits, finished = _by_sequence(output, steps, _end_tokens(self.original, self.call))
            padding = {".logits": finished[..., None]}
            return replace(answer, tensors={".logits": logits}, padding=padding, generated=True)
        flat = flatten(_stacked(output))
        found = {path: value for path, value in flat if isinstance(value, Tensor)}
        padding = output_masks(flat, self.original, self.call, self.padding_id)
        return replace(answer, tensors=found, padding=padding)


def _run(model: nn.Module, call: Call) -> Any:
    seed_all()
    with buffers_kept(model):
        return call.copy().to(model)


def _batch_sizes(call: Call) -> set[int]:
    lists = [value for value in (*call.args, *call.kwargs.values()) if isinstance(value, list)]
    return {*map(len, lists), *(len(tensor) for tensor in tensors(call) if tensor.dim() > 1)}


def _stacked(output: Any) -> Any:
    """A list with a vector for each sample is a batch."""
    if type(output) is not list or not all(isinstance(item, Tensor) for item in output):
        return output
    shapes = {item.shape for item in output}
    return torch.stack(output) if len(shapes) == 1 and output[0].dim() == 1 else output


def _end_tokens(model: nn.Module, call: Call) -> Tensor:
    config = call.kwargs.get("generation_config") or getattr(model, "generation_config", None)
    ids = call.kwargs.get("eos_token_id", getattr(config, "eos_token_id", None))
    return torch.as_tensor([] if ids is None else ids).flatten()


def _by_sequence(output: Generated, steps: Steps, end_tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The logits as [sequences, steps, vocabulary], and where a sequence had already ended."""
    rows, logits = len(steps[0]), output.logits
    if any(len(step) != rows for step in steps) or len(logits) != rows * len(steps):
        return logits[None], torch.zeros(1, len(logits), dtype=torch.bool)
    logits = logits.unflatten(0, (len(steps), rows)).transpose(0, 1)
    finished = torch.zeros(rows, len(steps), dtype=torch.bool)
    text = _sequences(output)
    # A beam search has more rows than texts, and none of its rows ever idles.
    if text is not None and len(text) == rows and text.shape[1] >= len(steps):
        ends = torch.isin(text[:, -len(steps) :], end_tokens)
        finished[:, 1:] = ends.cummax(1).values[:, :-1]
    return logits, finished


def _sequences(output: Generated) -> Tensor | None:
    first = next(iter(tensors(output.tokens)), None)
    return first if first is not None and first.dim() == 2 else None


def as_one_pass(answer: Answer) -> Call | None:
    """A decoder's forward pass over a text that it generated: as telling, and many times as fast.

    None for a model that needs more than the text, such as an encoder's output or an image.
    """
    config = getattr(answer.model, "config", None)
    if not answer.generated or getattr(config, "is_encoder_decoder", True):
        return None
    text = _sequences(answer.output)
    if text is None or any(tensor.is_floating_point() for tensor in tensors(answer.request)):
        return None
    return Call((), {"input_ids": text})
