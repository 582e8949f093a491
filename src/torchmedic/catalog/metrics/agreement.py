"""The share of samples, tokens or pixels that get the same top class as from the original.

It reads the outputs that are named logits, or else the first float tensor, or else ready labels.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from torchmedic.catalog.metrics import Answer, Misfit
from torchmedic.catalog.metrics._classes import TopClass

if TYPE_CHECKING:
    from torch import Tensor, nn

_FEATURES = re.compile(r"hidden|embed|pooler|features|attention|boxes|_ids$|loss")
_CLASSIFIER = re.compile(r"(^|\.)(fc|head|classifier|classify|cls)\w*(\.|$)")


def _class_dimension(scores: Tensor, model: nn.Module) -> int:
    """Sequences have their classes last and maps second, unless only the other fits a layer."""
    usual, other = (-1, 1) if scores.dim() <= 3 else (1, -1)
    widths = {len(weight) for weight in model.parameters() if weight.dim()}
    if scores.dim() > 2 and scores.shape[usual] not in widths and scores.shape[other] in widths:
        return other
    return usual


def _is_normalised(vectors: Tensor) -> bool:
    """Embeddings often have length 1. So may probabilities, but those are never negative."""
    has_length_1 = ((vectors.float().norm(dim=-1) - 1).abs() < 1e-3).all()
    return bool(has_length_1 and (vectors < 0).any())


class Agreement(TopClass):
    name = "agreement"
    order = 30

    def heads(self, answer: Answer) -> dict[str, int | None]:
        if answer.generated:
            raise Misfit("it compares classes, and the model generates tokens")
        if any(path.endswith("boxes") for path in answer.tensors):
            raise Misfit("it compares classes in place, and detections come in any order")
        floats = [path for path in answer.floats() if not _FEATURES.search(path)]
        paths = [path for path in floats if path.endswith("logits")] or floats[:1]
        heads: dict[str, int | None] = {}
        for path in paths:
            scores = answer.tensors[path]
            dim = _class_dimension(scores, answer.model)
            one_value_each = scores.dim() == 1 and len(scores) in answer.batch_sizes
            if scores.shape[dim] > 1 and not (one_value_each or _is_normalised(scores)):
                heads[path] = dim
        labels = [
            path
            for path, tensor in answer.tensors.items()
            if not (tensor.is_floating_point() or tensor.is_complex() or _FEATURES.search(path))
            if tensor.numel()
        ]
        heads = heads or dict.fromkeys(labels[:1])
        if not heads:
            raise Misfit("it needs labels, or scores for two classes or more, and not embeddings")
        return heads

    def suits(self, answer: Answer) -> bool:
        """A bare tensor may as well be an embedding, so the last layer's name decides."""
        if any(path.endswith("logits") or dim is None for path, dim in self.heads(answer).items()):
            return True
        names = [name for name, weight in answer.model.named_parameters() if weight.dim() > 1]
        return any(_CLASSIFIER.search(name) for name in names[-1:])
