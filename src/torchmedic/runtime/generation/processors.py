"""Quicker forms of the logits processors that search or sort the whole vocabulary each time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchmedic.runtime.generation.stock import is_stock

# By class: the attribute that has the banned tokens, and whether they are banned at this length.
_BANS: dict[str, tuple[str, Callable[[Any, int], bool]]] = {
    "MinLengthLogitsProcessor": ("eos_token_id", lambda own, length: length < own.min_length),
    "MinNewTokensLengthLogitsProcessor": (
        "eos_token_id",
        lambda own, length: length - own.prompt_length_to_skip < own.min_new_tokens,
    ),
    "SuppressTokensAtBeginLogitsProcessor": (
        "begin_suppress_tokens",
        lambda own, length: length == own.begin_index,
    ),
    "SuppressTokensLogitsProcessor": ("suppress_tokens", lambda own, length: True),
}


def quicker(processor: Any) -> Any:
    name = type(processor).__name__
    if name in _BANS and is_stock(type(processor).__call__):
        return _Ban(processor, *_BANS[name])
    if name == "TopPLogitsWarper" and is_stock(type(processor).__call__):
        return _TopP(processor)
    return processor


def most_likely(scores: Tensor) -> Tensor:
    """NumPy's `argmax` is many times as fast as torch's, and takes the first of equals too."""
    if scores.dtype is not torch.float32 or scores.requires_grad:
        return scores.argmax(-1)
    return torch.tensor(scores.numpy().argmax(-1))


@dataclass
class _Ban:
    theirs: Any
    attribute: str
    applies: Callable[[Any, int], bool]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        scores, size = scores.clone(), scores.shape[-1]
        if self.applies(self.theirs, input_ids.shape[-1]):
            banned = getattr(self.theirs, self.attribute).flatten().tolist()
            known = torch.tensor([each for each in banned if 0 <= each < size], dtype=torch.long)
            scores.index_fill_(-1, known, -math.inf)
        return scores


@dataclass
class _TopP:
    """Sorts only the tokens that top-k has left."""

    theirs: Any

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        columns = (scores != -math.inf).any(0).nonzero().squeeze(1)
        if self.theirs.filter_value != -math.inf or not 0 < len(columns) < scores.shape[-1]:
            return self.theirs(input_ids, scores)
        return scores.index_copy(1, columns, self.theirs(input_ids, scores[:, columns]))
