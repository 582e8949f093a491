"""Each metric, on outputs whose score is known."""

import math
from dataclasses import replace

import pytest
import torch
from torch import nn

from torchmedic.catalog.metrics import Misfit, get_metric
from torchmedic.worker.call import Call
from torchmedic.worker.score.answers import Asker
from torchmedic.worker.score.calls import _suitable_metric

VOCABULARY = 11


class Gives(nn.Module):
    def __init__(self, output):
        super().__init__()
        self.output = output
        self.table, self.last = nn.Embedding(VOCABULARY, 4), nn.Conv1d(4, 7, 1)
        self.token_types = nn.Embedding(2, 4)

    def forward(self, *args, **kwargs):
        return self.output


def answer(output, padding=None, **kwargs):
    found = Asker(Gives(output), Call((), kwargs), None, True).ask_original()[0]
    return found if padding is None else replace(found, padding={"": padding[..., None]})


def scores(name, reference, output, **kwargs):
    metric = get_metric(name)
    kept = [metric.extract(answer(each, **kwargs)) for each in (reference, output)]
    return [(pytest.approx(s.score), s.count) for s in metric.compare(*kept, None)]


def one_hot(classes, width=VOCABULARY):
    return nn.functional.one_hot(torch.tensor(classes), width).float()


def detections(*rows):
    table = torch.tensor(rows, dtype=torch.float32).reshape(-1, 6)
    return {"boxes": table[:, :4], "scores": table[:, 4], "labels": table[:, 5].long()}


def test_cosine_scores_each_row_whatever_its_length():
    reference = torch.tensor([[1.0, 0], [1, 0], [1, 0]])
    output = torch.tensor([[5.0, 0], [1, 1], [-1, 0]])
    assert scores("cosine", reference, output) == [(1, 1), (math.sqrt(0.5), 1), (-1, 1)]
    assert scores("cosine", reference.numpy(), output.numpy())[1] == (math.sqrt(0.5), 1)
    assert scores("cosine", list(reference), list(output))[2] == (-1, 1)


def test_cosine_leaves_out_masked_positions_and_only_those():
    reference, mask = torch.randn(2, 3, 5), torch.tensor([[1, 1, 1], [1, 1, 0]])
    output = reference.clone()
    output[:, 2] *= -1
    assert scores("cosine", reference, output, padding=mask == 0) == [(1 / 3, 1), (1, 1)]


def test_cosine_takes_the_worst_tensor_but_not_the_cache():
    good, bad = torch.ones(1, 4), -torch.ones(1, 4)
    assert scores("cosine", {"a": good, "b": good}, {"a": good, "b": bad}) == [(-1, 1)]
    reference, output = ({"a": good, "past_key_values": [cache]} for cache in (good, bad))
    assert scores("cosine", reference, output) == [(1, 1)]


def test_cosine_counts_nan_and_a_lost_vector_as_misses_and_two_zeros_as_nothing():
    reference = torch.tensor([[1.0, 2], [1, 2], [0, 0], [0, 0]])
    output = torch.tensor([[math.nan, 2], [0, 0], [1, 0], [0, 0]])
    assert scores("cosine", reference, output) == [(0, 1), (0, 1), (0, 1), (0, 0)]


def test_agreement_per_sample_token_and_pixel():
    assert scores("agreement", one_hot([1, 2]), one_hot([1, 3])) == [(1, 1), (0, 1)]
    mask = torch.tensor([[1, 1, 1], [1, 1, 0]])
    tokens = one_hot([[1, 2, 3], [4, 5, 6]]), one_hot([[1, 2, 0], [4, 5, 0]])
    assert scores("agreement", *tokens, padding=mask == 0) == [(2 / 3, 3), (1, 2)]
    maps = [one_hot([[[1, 2], [3, last]]]).movedim(-1, 1) for last in (4, 5)]
    assert scores("agreement", *maps) == [(0.75, 4)]


def test_agreement_finds_the_classes_of_a_1d_conv_in_the_middle():
    frames = [one_hot([[1, 2, last]], 7).movedim(-1, 1) for last in (4, 5)]
    assert scores("agreement", *frames) == [(2 / 3, 3)]


def test_agreement_takes_ready_labels_and_every_head_of_logits():
    assert scores("agreement", torch.tensor([3, 4]), torch.tensor([3, 5])) == [(1, 1), (0, 1)]
    spans = [{"start_logits": one_hot([1]), "end_logits": one_hot([end])} for end in (4, 5)]
    assert scores("agreement", *spans) == [(0.5, 2)]


def test_a_nan_is_no_top_class():
    output = one_hot([0])
    output[0, 0] = math.nan
    assert scores("agreement", one_hot([0]), output) == [(0, 1)]


def test_tokens_of_a_forward_pass():
    assert scores("tokens", one_hot([[1, 2, 3, 4]]), one_hot([[1, 0, 3, 4]])) == [(0.75, 4)]


def test_the_harm_to_a_class_shows_before_it_flips():
    metric, reference = get_metric("agreement"), torch.tensor([[9.0, 0]])
    moved, shifted = reference + torch.tensor([0, 0.1]), reference + 3
    assert metric.harm(answer(reference), answer(moved))[0] > 0
    assert metric.harm(answer(reference), answer(shifted)) == [0]


CAT, DOG = (0, 0, 10, 10, 0.9, 1), (20, 20, 40, 40, 0.6, 2)


@pytest.mark.parametrize(
    ("found", "score"),
    [
        ([DOG, CAT], 1),
        ([(1, 0, 11, 10, 0.9, 1), DOG], 1),
        ([(6, 0, 16, 10, 0.9, 1), DOG], 1.2 / 3),
        ([(0, 0, 10, 10, 0.9, 2), DOG], 1.2 / 3),
        ([CAT], 1.8 / 2.4),
        ([CAT, CAT, DOG], 3 / 3.9),
        ([], 0),
    ],
    ids=["reordered", "nudged", "moved", "relabelled", "lost", "doubled", "none"],
)
def test_boxes_match_in_any_order_by_label_and_overlap(found, score):
    assert scores("boxes", [detections(CAT, DOG)], [detections(*found)]) == [(score, 1)]
    rows = [[torch.tensor(each).reshape(-1, 6).float()] for each in ([CAT, DOG], found)]
    assert scores("boxes", *rows) == [(score, 1)]


def test_an_image_with_no_box_on_either_side_proves_nothing():
    assert scores("boxes", [detections()], [detections()]) == [(0, 0)]
    assert scores("boxes", [detections()], [detections(CAT)]) == [(0, 1)]


def test_boxes_of_detr_ignore_the_queries_that_found_no_object():
    boxes = torch.tensor([[[0.2, 0.2, 0.2, 0.2], [0.7, 0.7, 0.2, 0.2]]])
    reference = {"logits": 30 * one_hot([[1, 2]], 3), "pred_boxes": boxes}
    idle_moved = reference | {"pred_boxes": boxes * torch.tensor([[1], [0.1]])}
    assert scores("boxes", reference, idle_moved) == [(1, 1)]
    swapped = reference | {"pred_boxes": boxes.flip(1)}
    assert scores("boxes", reference, swapped)[0][0].expected < 1e-6


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("cosine", torch.ones(3, 1)),
        ("cosine", torch.ones(3)),
        ("cosine", torch.ones(3, 4).long()),
        ("agreement", torch.ones(3, 1)),
        ("agreement", {"last_hidden_state": torch.ones(3, 2, 4)}),
        ("agreement", torch.tensor([[0.6, -0.8]])),
        ("agreement", [detections(CAT)]),
        ("tokens", {"logits": torch.ones(3, 2)}),
        ("boxes", torch.full((3, 6), 0.5)),
    ],
)
def test_a_metric_refuses_an_output_of_another_kind(name, output):
    with pytest.raises(Misfit):
        get_metric(name).extract(answer(output, x=torch.ones(3, 5)))


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("cosine", torch.ones(3, 5)),
        ("cosine", {"last_hidden_state": torch.ones(3, 2, 4)}),
        ("agreement", {"logits": torch.ones(3, 2)}),
        ("tokens", {"logits": torch.ones(3, 2, VOCABULARY)}),
        ("boxes", [detections(CAT)]),
        (None, torch.ones(3, 1)),
    ],
)
def test_the_metric_that_is_suggested(name, output):
    assert _suitable_metric(answer(output)) == name
