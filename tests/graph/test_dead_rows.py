"""Tokens that cannot reach an output are skipped, and all others are computed."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import torchmedic
from torchmedic.runtime.model import runtime_of

SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
SIZES |= {"intermediate_size": 64, "vocab_size": 50, "pad_token_id": 0}


def products_on_live_rows(model):
    (version,) = [v for graphs in runtime_of(model).all_graphs() for v in graphs.versions]
    nodes = [node for stage in version.lowered.program.stages for node in stage.nodes]
    return sum(node.op == "spread_rows" for node in nodes)


def padded(lengths, seed, left=False):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if left else mask
    ids = torch.randint(3, 50, mask.shape, generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


def served_alike(model, batches, read=lambda output: output):
    twin = copy.deepcopy(model.eval())
    torchmedic.optimize(model)
    with torch.no_grad():
        for batch in batches:
            torch.testing.assert_close(read(model(**batch)), read(twin(**batch)))
    assert torchmedic.stats(model).whole == len(batches)


BATCHES = [
    padded([9, 4, 6], 0),
    padded([3, 60, 27, 1], 1),
    padded([70, 2], 2, left=True),
    padded([5, 30, 11], 3, left=True),
]


@pytest.mark.parametrize("family", ["bert", "roberta", "electra"])
def test_a_classifier_skips_its_padding(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, initializer_range=0.2, **SIZES)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    served_alike(model, BATCHES, lambda output: output.logits)
    assert products_on_live_rows(model) >= 3 * SIZES["num_hidden_layers"]


def test_padding_that_is_returned_is_computed():
    torch.manual_seed(0)
    model = transformers.BertModel(transformers.BertConfig(**SIZES))
    served_alike(model, BATCHES, lambda output: output.last_hidden_state)


class Reader(nn.Module):
    """One layer of attention under an additive mask, of which `read` takes a part."""

    def __init__(self, read):
        super().__init__()
        self.first, self.mix, self.last = nn.Linear(8, 8), nn.Linear(8, 24), nn.Linear(8, 8)
        self.read = read

    def forward(self, x, mask):
        x = self.first(x)
        heads = [part.view(*x.shape[:2], 2, 4).transpose(1, 2) for part in self.mix(x).chunk(3, -1)]
        mixed = F.scaled_dot_product_attention(*heads, mask).transpose(1, 2).reshape(x.shape)
        return self.read(self.last(mixed) + x)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x[:, 0],
        lambda x: x[:, -1],
        lambda x: x[:, 1:3],
        lambda x: x[:, 0] + x[:, -1],
        lambda x: x[:, 0] + x.mean(1),
        lambda x: x[:, 0] / x.shape[1],
        lambda x: x.transpose(1, 2)[:, 0],
        lambda x: x.reshape(x.shape[0], 8, -1)[:, 1],
        lambda x: (x / x.norm(dim=-1, keepdim=True))[:, 0],
    ],
)
@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.float32).min, -5.0])
def test_whatever_is_read_is_right(read, hidden):
    torch.manual_seed(0)
    model = Reader(read).eval()
    twin = copy.deepcopy(model)
    torchmedic.optimize(model)
    # The last batch has a sample in which every key is hidden.
    for lengths in [8, 5], [8, 3], [4, 40, 33], [6, 2], [7, 0, 3]:
        visible = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        mask = torch.where(visible, 0.0, hidden)[:, None, None]
        x = torch.randn(*visible.shape, 8)
        with torch.no_grad():
            torch.testing.assert_close(model(x, mask), twin(x, mask))
    assert torchmedic.stats(model).whole == 5


class LateMask(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8)

    def forward(self, x, visible):
        mask = torch.zeros(x.shape[0], 1, 1, x.shape[1], dtype=torch.bool)
        mask[..., 0] = True
        heads = self.project(x).view(*x.shape[:2], 2, 4).transpose(1, 2)
        mask[:, 0, 0] |= visible
        return F.scaled_dot_product_attention(x.view_as(heads), heads, heads, mask)


def test_a_mask_that_is_finished_late_hides_nothing_too_early():
    torch.manual_seed(0)
    only_the_first = torch.zeros(2, 6, dtype=torch.bool)
    masks = only_the_first, only_the_first, *(torch.rand(2, 6) < 0.7 for _ in range(3))
    served_alike(LateMask(), [{"x": torch.randn(2, 6, 8), "visible": each} for each in masks])
