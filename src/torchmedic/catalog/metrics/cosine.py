"""The cosine between the original's vectors and the variant's, for embeddings and hidden states.

A sequence scores the mean over its real positions, and a feature map counts as one vector. Where
the output has several tensors, a sample scores as its worst one does.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torchmedic.catalog.metrics import Answer, Metric, Misfit, require_same_shapes
from torchmedic.records.scores import Sample

if TYPE_CHECKING:
    from torch import Tensor


def _as_vectors(tensor: Tensor) -> Tensor:
    """As [samples, positions, features]."""
    if tensor.dim() == 1:
        return tensor[None, None]
    return tensor if tensor.dim() == 3 else tensor.flatten(1)[:, None]


def _cosines(reference: Tensor, output: Tensor) -> Tensor:
    """For each sample, the mean over its positions; NaN if none has anything to compare."""
    reference, output = reference.double(), output.double()
    # Such as the minus infinity with which a model rules out a class.
    alike = (reference == output) & reference.isinf()
    reference, output = reference.masked_fill(alike, 0), output.masked_fill(alike, 0)
    lengths = reference.norm(dim=-1), output.norm(dim=-1)
    cosines = (reference * output).sum(-1) / (lengths[0] * lengths[1])
    cosines = cosines.nan_to_num(0, 0, 0).clamp(-1, 1)
    cosines[(reference == output).all(-1)] = 1
    counted = lengths[0].isfinite() & ((lengths[0] != 0) | (lengths[1] != 0))
    means: Tensor = (cosines * counted).sum(-1) / counted.sum(-1)
    return means


class Cosine(Metric):
    name = "cosine"

    def extract(self, answer: Answer) -> dict[str, Tensor]:
        if answer.generated:
            raise Misfit("it compares vectors, and the model generates tokens")
        vectors = {}
        for path, tensor in answer.floats().items():
            if path in answer.padding:
                tensor = tensor.masked_fill(answer.padding[path], 0)
            one_value_each = tensor.dim() == 1 and len(tensor) in answer.batch_sizes
            # The cosine of single numbers only compares their signs.
            if _as_vectors(tensor).shape[-1] > 1 and not one_value_each:
                vectors[path] = _as_vectors(tensor).clone()
        if not vectors:
            raise Misfit("it needs a vector of floats for each sample")
        return vectors

    def compare(
        self, reference: dict[str, Tensor], output: dict[str, Tensor], request: Any
    ) -> list[Sample]:
        require_same_shapes(reference, output)
        worst, *others = (_cosines(reference[path], output[path]) for path in reference)
        for other in others:
            # A tensor that does not follow the batch counts for every sample.
            worst = worst.fmin(other if other.shape == worst.shape else other.nanmean())
        return [Sample(0.0, 0) if score.isnan() else Sample(float(score)) for score in worst]
