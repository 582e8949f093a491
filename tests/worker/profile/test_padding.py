"""Padding in the user's own batches, and sorting them by length."""

import pytest
import torch
from torch import nn

from torchmedic.worker.call import Call
from torchmedic.worker.profile.padding import measure_padding

# 62 real positions of 120. Sorted into four batches, they need 75.
LENGTHS = [[10, 1, 2], [10, 4, 3], [6, 10, 1], [10, 2, 3]]


class Pool(nn.Module):
    def __init__(self, masks=True, padding_idx=None):
        super().__init__()
        self.table, self.masks = nn.Embedding(50, 4, padding_idx), masks

    def forward(self, ids, attention_mask=None, key_padding_mask=None, lengths=None):
        real, states = (ids != 0)[..., None], self.table(ids) + 1
        return states, (states * real).sum(1) if self.masks else states.mean(1)


def requests(describe, left=False, width=10):
    calls = []
    for lengths in map(torch.tensor, LENGTHS):
        real = torch.arange(width) < lengths[:, None]
        real = real.flip(1) if left else real
        calls.append(Call((torch.randint(1, 50, real.shape) * real,), describe(real)))
    return calls


def measure(model, calls):
    with torch.inference_mode():
        return measure_padding(model, calls, seconds=10, latency=0)


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize(
    ("argument", "encode"),
    [
        ("attention_mask", lambda real: real.long()),
        ("attention_mask", lambda real: torch.where(real, 0.0, -1e9)),
        ("attention_mask", lambda real: ~real),
        ("key_padding_mask", lambda real: ~real),
    ],
)
def test_padding_is_read_from_any_kind_of_mask(argument, encode, left):
    found = measure(Pool(), requests(lambda real: {argument: encode(real)}, left))
    assert (found.argument, found.positions, found.padded) == (argument, 120, 58)
    assert (found.batches, found.padded_when_sorted) == (4, 13)
    assert found.cure.equal and not found.estimated


def test_lengths_or_the_padding_token_serve_where_there_is_no_mask():
    by_length = measure(Pool(), requests(lambda real: {"lengths": real.sum(1)}))
    by_token = measure(Pool(padding_idx=0), requests(lambda real: {}))
    assert (by_length.argument, by_length.padded, by_length.cure.equal) == ("lengths", 58, True)
    assert (by_token.argument, by_token.padded, by_token.cure.equal) == ("ids", 58, True)


def test_padding_to_a_fixed_length_counts_too():
    found = measure(Pool(), requests(lambda real: {"attention_mask": real}, width=20))
    assert (found.positions, found.padded) == (240, 178)


def test_a_gain_is_marked_as_an_estimate_where_not_every_batch_could_be_timed():
    calls = requests(lambda real: {"attention_mask": real}) * 3
    with torch.inference_mode():
        found = measure_padding(Pool(), calls, seconds=0, latency=0)
    assert found.estimated and found.cure.equal


def test_a_model_whose_answer_depends_on_its_padding_is_seen_to():
    found = measure(Pool(masks=False), requests(lambda real: {"attention_mask": real}))
    assert not found.cure.equal


def test_a_full_mask_or_one_with_holes_is_no_padding():
    full = requests(lambda real: {"attention_mask": torch.ones_like(real)})
    holes = requests(lambda real: {"attention_mask": real.roll(3, 1)})
    assert measure(Pool(), full) is None and measure(Pool(), holes) is None
