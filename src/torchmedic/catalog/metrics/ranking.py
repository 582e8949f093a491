"""The share of orderings that stay the same in their first 10 places, for rerankers and retrieval.

One score for each item of a call, as a reranker gives, is one ordering. Otherwise each row of
scores is one. Embeddings are ranked as a search would: each orders the call's others by cosine.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torchmedic.catalog.metrics import Answer, Metric, Misfit, require_same_shapes
from torchmedic.records.scores import Sample

if TYPE_CHECKING:
    from torch import Tensor

# A page of results, as in nDCG@10. Near ties further down change places, and nobody sees it.
_PLACES = 10
# In order of preference. Any other output counts as an embedding.
_SCORES = ("logits", "score", "similarit")
_EMBEDDINGS = ("sentence_embedding", "embeds")


def _orderings(answer: Answer) -> Tensor:
    """As [orderings, items]."""
    floats = answer.floats()
    named = [path for word in _SCORES + _EMBEDDINGS for path in floats if word in path]
    path = [*named, *floats][0]
    values = floats[path].double()
    if values.dim() == 1 or values[0].numel() == 1:
        return values.reshape(1, -1)
    if any(word in path for word in _SCORES):
        return values.flatten(1)
    if values.dim() == 3:  # Hidden states, which are pooled over their real positions.
        values = values.masked_fill(answer.padding[path], 0) if path in answer.padding else values
        values = values.sum(1)
    vectors: Tensor = values.flatten(1)
    vectors = vectors / vectors.norm(dim=1, keepdim=True).clamp(min=1e-30)
    is_other = ~vectors.new_ones(len(vectors)).diag().bool()
    return (vectors @ vectors.T)[is_other].reshape(len(vectors), len(vectors) - 1)


class Ranking(Metric):
    name = "ranking"
    is_share = True
    order = 110

    def extract(self, answer: Answer) -> dict[str, Tensor]:
        if answer.generated or not answer.floats():
            raise Misfit("it needs scores or embeddings of the items that are ranked")
        return {"": _orderings(answer).clone()}

    def compare(
        self, reference: dict[str, Tensor], output: dict[str, Tensor], request: Any
    ) -> list[Sample]:
        require_same_shapes(reference, output)
        expected, got = reference[""], output[""]
        if expected.shape[1] < 2:
            return [Sample(0.0, 0)] * len(expected)
        places = min(_PLACES, expected.shape[1])
        # By the original's scores, so that items which it ties may change places.
        chosen = expected.gather(1, got.topk(places).indices)
        kept = (chosen == expected.topk(places).values).all(1) & ~got.isnan().any(1)
        counted = ~expected.isnan().any(1)
        return [Sample(float(k), int(c)) for k, c in zip(kept, counted, strict=True)]

    def harm(self, reference: Answer, output: Answer) -> list[float]:
        """How far the scores of one ordering move against each other."""
        moves = (_orderings(output) - _orderings(reference)).nan_to_num(0, 0, 0)
        return moves.var(1).tolist() if moves.shape[1] > 1 else [0.0] * len(moves)

    def suits(self, answer: Answer) -> bool:
        """A reranker has one logit for each item."""
        return any(
            path.endswith("logits") and t.shape[-1] == 1 for path, t in answer.floats().items()
        )
