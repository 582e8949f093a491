import pytest
import torch
from torch import nn

from torchmedic.calls.difference import flatten
from torchmedic.catalog.metrics import get_metric
from torchmedic.worker.call import Call
from torchmedic.worker.load.padded_outputs import output_masks
from torchmedic.worker.load.padding import pad
from torchmedic.worker.score.answers import Asker

MODEL = nn.Identity()
KEEP = torch.tensor([[1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]])
IDS = torch.tensor([[1, 9, 5, 6, 7, 2], [5, 6, 3, 2, 9, 9]])


class Attends(nn.Module):
    """`hidden` is the mask's value for padding. With None it hides nothing."""

    def __init__(self, hidden, causal=False):
        super().__init__()
        self.hidden, self.causal, self.table = hidden, causal, nn.Embedding(10, 8)

    def forward(self, ids, **masks):
        x = self.table(ids)
        scores = x @ x.mT / 8
        if self.hidden is not None:
            [marker] = masks.values() or [ids]
            scores = scores.masked_fill(marker[:, None] == self.hidden, -1e9)
        if self.causal:
            scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
        return x + scores.softmax(-1) @ x


class Classifies(Attends):
    """It has as many classes as the texts have tokens."""

    def forward(self, ids, padding_mask):
        return (super().forward(ids, mask=padding_mask) * padding_mask[..., None]).sum(1)[:, :6]


def padding_of(model, padding_id=None, **masks):
    call = Call((IDS,), masks)
    found = output_masks(flatten(call.to(model)), model, call, padding_id)
    return found[""].squeeze(-1).int().tolist() if found else None


@pytest.mark.parametrize("name", ["padding_mask", "attention_mask", "valid"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
@pytest.mark.parametrize("keep", [KEEP, KEEP.flip(1)], ids=["right", "left"])
@pytest.mark.parametrize("hidden", [0, 1])
def test_padding_is_what_the_model_hides_whatever_the_mask_is_called(name, dtype, keep, hidden):
    mask = (1 - keep if hidden else keep).to(dtype)
    assert padding_of(Attends(hidden), **{name: mask}) == (1 - keep).tolist()


def test_a_decoders_padding_is_found_at_either_end():
    for keep in KEEP, KEEP.flip(1):
        assert padding_of(Attends(0, causal=True), mask=keep) == (1 - keep).tolist()


def test_an_id_is_padding_at_the_end_of_a_text_if_the_model_hides_it():
    assert padding_of(Attends(9), padding_id=9) == (1 - KEEP).tolist()
    assert padding_of(Attends(None), padding_id=9) is None


@pytest.mark.parametrize(
    ("model", "mask"),
    [
        (Attends(None), KEEP),
        (Attends(None, causal=True), KEEP.flip(1)),
        (Classifies(0), KEEP),
        (Attends(0), torch.tensor([[1, 1, 1, 1, 1, 1], [1, 1, 0, 0, 1, 1]])),
    ],
    ids=["ignored", "ignored by a decoder", "classes", "a hole"],
)
def test_in_doubt_nothing_is_padding(model, mask):
    assert padding_of(model, padding_mask=mask) is None


class Scales(nn.Linear):
    def forward(self, x, padding_mask):
        return super().forward(x) * padding_mask[..., None] + 1


@pytest.mark.parametrize("attends", [True, False])
def test_a_variant_that_negates_the_real_positions_scores_badly(attends):
    model = Attends(0) if attends else Scales(8, 8)
    call = Call((IDS if attends else torch.randn(2, 6, 8),), {"padding_mask": KEEP})
    asker, cosine = Asker(model, call, None, False), get_metric("cosine")

    class Negates(nn.Module):
        def forward(self, x, padding_mask):
            return model(x, padding_mask=padding_mask) * (1 - 2 * padding_mask[..., None])

    with torch.no_grad():
        answers = asker.ask_original()[0], asker.ask(Negates(), [], lambda call: call)
    samples = cosine.compare(*map(cosine.extract, answers), call)
    assert [s.score for s in samples] == pytest.approx([-1, -1 if attends else -1 / 3])


def test_a_batch_that_has_padding_gets_no_more():
    assert pad(MODEL, Call((), {"mask": KEEP}), padding_id=9) is None
    assert pad(MODEL, Call((), {"ids": IDS}), padding_id=9) is None


def test_a_padded_batch_keeps_its_first_text_and_every_end_token():
    ids = torch.tensor([[5, 6, 7, 2], [8, 9, 4, 2]])
    call = Call((), {"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    padded = pad(MODEL, call, padding_id=1).kwargs
    assert padded["input_ids"].tolist() == [[5, 6, 7, 2], [8, 9, 2, 1]]
    assert padded["attention_mask"].tolist() == [[1, 1, 1, 1], [1, 1, 1, 0]]
    assert ids[1, 3] == 2
