"""The metric `ranking`, on orderings whose changes are known."""

import pytest
import torch
from catalog.test_metrics import answer, scores

from torchmedic.catalog.metrics import Misfit, get_metric

KEPT, CHANGED, UNCOUNTED = (1, 1), (0, 1), (0, 0)


def logits(*values):
    return {"logits": torch.tensor(values, dtype=torch.float32)[:, None]}


def test_a_rerankers_call_is_one_ordering():
    assert scores("ranking", logits(3, 1, 2), logits(9, -5, 0)) == [KEPT]
    assert scores("ranking", logits(3, 1, 2), logits(3, 2.01, 2)) == [CHANGED]
    assert scores("ranking", torch.tensor([3.0, 1]), torch.tensor([1.0, 3])) == [CHANGED]


def test_ties_and_places_after_the_tenth_may_change():
    assert scores("ranking", logits(2, 2, 1), logits(2, 2.1, 1)) == [KEPT]
    assert scores("ranking", logits(*range(12)), logits(1, 0, *range(2, 12))) == [KEPT]
    assert scores("ranking", logits(*range(12)), logits(0, 2, 1, *range(3, 12))) == [CHANGED]


def test_a_nan_changes_an_ordering_and_one_item_has_none():
    assert scores("ranking", logits(2, 1), logits(float("nan"), 1)) == [CHANGED]
    assert scores("ranking", logits(2), logits(5)) == [UNCOUNTED]
    assert scores("ranking", torch.ones(1, 4), torch.ones(1, 4)) == [UNCOUNTED]


def test_each_row_of_scores_is_an_ordering():
    reference = {"scores": torch.tensor([[1.0, 2, 3], [1, 2, 3]])}
    output = {"scores": torch.tensor([[0.0, 5, 6], [2, 1, 3]])}
    assert scores("ranking", reference, output) == [KEPT, CHANGED]


@pytest.mark.parametrize("shape", [(3, 2), (3, 1, 2)])
def test_an_embedding_orders_the_others_by_cosine(shape):
    def at(*angles):
        angles = torch.tensor(angles)
        return torch.stack([angles.cos(), angles.sin()], dim=1).reshape(shape)

    assert scores("ranking", at(0, 0.4, 1), 5 * at(1, 1.4, 2)) == [KEPT] * 3
    assert scores("ranking", at(0, 0.4, 1), at(0, 0.6, 1)) == [KEPT, CHANGED, KEPT]


def test_harm_shows_a_move_that_changes_no_ordering_and_ignores_a_shift():
    harm, reference = get_metric("ranking").harm, answer(logits(3, 1))
    assert harm(reference, answer(logits(4, 2))) == [0]
    assert harm(reference, answer(logits(2, 1))) == [0.5]


def test_it_is_suggested_for_a_reranker_and_refuses_labels():
    metric = get_metric("ranking")
    assert metric.suits(answer(logits(3, 1))) and not metric.suits(answer(torch.ones(2, 3)))
    with pytest.raises(Misfit, match="scores or embeddings"):
        metric.extract(answer(torch.tensor([1, 2])))
