import pytest
import torch
from torch import nn

from torchmedic.worker.load.padding import pad, padded_positions
from torchmedic.worker.load.requests import Call

MODEL = nn.Identity()
KEEP = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])


@pytest.mark.parametrize(
    "inputs",
    [
        {"attention_mask": KEEP},
        {"src_key_padding_mask": KEEP == 0},
        {"mask": KEEP.float()},
        {"mask": KEEP == 0},
        {"ids": torch.tensor([[9, 5, 6, 7], [5, 6, 9, 9]])},
    ],
    ids=str,
)
def test_padding_is_found_whichever_way_it_is_marked(inputs):
    [padding] = padded_positions(MODEL, Call((), inputs), padding_id=9)
    assert torch.equal(padding, KEEP == 0)
    assert pad(MODEL, Call((), inputs), padding_id=9) is None


@pytest.mark.parametrize(
    "mask",
    [
        torch.ones(4, 4).tril(),
        torch.ones(4, 4, dtype=torch.bool).triu(1),
        torch.tensor([[0, 0, 0, 0], [0, 1, 1, 0]]),
        torch.stack([torch.zeros(4, 4), torch.eye(4)]),
    ],
)
def test_a_causal_mask_or_a_hole_is_no_padding(mask):
    assert padded_positions(MODEL, Call((), {"mask": mask}), None) == []


def test_a_padded_batch_keeps_its_first_text_and_every_end_token():
    ids = torch.tensor([[5, 6, 7, 2], [8, 9, 4, 2]])
    call = Call((), {"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    padded = pad(MODEL, call, padding_id=1).kwargs
    assert padded["input_ids"].tolist() == [[5, 6, 7, 2], [8, 9, 2, 1]]
    assert padded["attention_mask"].tolist() == [[1, 1, 1, 1], [1, 1, 1, 0]]
    assert ids[1, 3] == 2
