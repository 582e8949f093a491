import pickle

import pytest
import torch
from nets import skipped, tuned
from torch import nn

from torchmedic.catalog.knobs import get_knob
from torchmedic.core.errors import TorchmedicError
from torchmedic.records.model_info import ModelInfo
from torchmedic.workloads.buckets import padded_size
from torchmedic.workloads.heights import long_tailed_heights
from torchmedic.workloads.replay import Listed


def bucketed(model, scheme, *inputs):
    return tuned(model.eval(), {"bucket": scheme}, inputs=inputs)


@pytest.mark.parametrize(
    ("scheme", "sizes"),
    [
        ("pow2", {1: 1, 3: 4, 64: 64, 65: 128}),
        ("multiple:32", {1: 32, 32: 32, 33: 64}),
        ("edges:10/50", {1: 10, 10: 10, 11: 50, 51: 51}),
        ("tiered:200", {200: 200, 201: 250, 599: 600, 601: 700, 1201: 1400, 2401: 2800}),
        ("tiered:2", {3: 3, 25: 28}),
    ],
)
def test_sizes_are_padded_up_and_aligned_ones_stay(scheme, sizes):
    assert {size: padded_size(size, scheme) for size in sizes} == sizes


def test_tiers_leave_35_of_the_463_heights_for_4_6_percent_more_rows():
    heights = long_tailed_heights()
    padded = [padded_size(height, "tiered:200") for height in heights]
    assert (len(set(heights)), len(set(padded))) == (463, 35)
    assert round(sum(padded) / sum(heights), 3) == 1.046


@pytest.mark.parametrize(
    "value", ["multiple", "multiple:0", "tiered:4/8", "edges:", "edges:a", "8"]
)
def test_a_bad_value_is_answered_with_the_valid_forms(value):
    with pytest.raises(TorchmedicError, match="multiple:N, tiered:MIN, edges:a/b/c"):
        get_knob("bucket").parse(value)


def test_it_is_proposed_only_for_varying_shapes_and_needs_permission():
    knob = get_knob("bucket")
    assert knob.propose(ModelInfo(inputs=["1x3x8x8"])) == []
    assert knob.propose(ModelInfo(inputs=["1x3x200..7680x320"])) == ["tiered:200", "pow2"]
    assert knob.propose(ModelInfo(inputs=["1x8..256:int64"])) == ["multiple:16", "pow2"]
    assert knob.permission("pow2", ModelInfo()) == "pad"


def test_outputs_of_strided_and_upsampled_layers_are_cropped_to_their_own_sizes():
    model = nn.Sequential(nn.Conv2d(2, 3, 4, 3), nn.Conv2d(3, 3, 2, 2), nn.Upsample(scale_factor=2))
    fast, seen = bucketed(model, "multiple:16", "1x2x9..60x9..60"), set()
    fast[0].register_forward_pre_hook(lambda module, args: seen.add(args[0].shape[2]))
    for height in range(9, 61):
        x = torch.randn(1, 2, height, 69 - height)
        torch.testing.assert_close(fast(x), model(x))
        assert fast(x).is_contiguous()
    assert seen == {16, 32, 48, 64}


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 8)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, ids, padding_mask):
        x = self.table(ids)
        x, weights = self.attention(x, x, x, key_padding_mask=padding_mask)
        return {"tokens": x, "weights": weights, "first": x[:, 0]}


def test_a_mask_hides_the_padding_however_the_arguments_are_given():
    model = Encoder()
    fast = pickle.loads(pickle.dumps(bucketed(model, "pow2", "1x2..20:int64", "1x2..20:bool")))
    ids, mask = torch.randint(9, (1, 5)), torch.zeros(1, 5, dtype=torch.bool)
    torch.testing.assert_close(fast(ids, mask), model(ids, mask))
    torch.testing.assert_close(fast(padding_mask=mask, ids=ids), model(ids, mask))


@pytest.mark.parametrize(
    ("model", "shape", "reason"),
    [
        (nn.ReLU(), "1x8", "no dimension of the inputs varies"),
        (nn.Flatten(), "1x2..9x3..9", "mixes two varying sizes"),
        (nn.Upsample(scale_factor=1.5), "1x1x4..40", "even steps"),
    ],
)
def test_what_cannot_be_padded_or_cropped_is_skipped_with_the_reason(model, shape, reason):
    assert reason in skipped(model, {"bucket": "pow2"}, [shape])


def test_the_odd_probe_of_a_log_is_one_that_gets_padded():
    log = Listed([[(1, 3, height, 32)] for height in (200, 200, 200, 200, 232, 271, 873, 1200)])
    assert log.probe("odd") == [(1, 3, 271, 32)]
