"""Whole models under kernels=native."""

import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from nets import (
    FAST,
    assert_same,
    assert_served,
    layers,
    left_to_torch,
    randomised,
    residual_net,
    skipped,
    tuned,
)
from torch import nn

from torchmedic.core.errors import Unavailable
from torchmedic.kernels.native import library

pytestmark = pytest.mark.skipif(not library.is_available(), reason="the kernels are not built")
NATIVE = {"kernels": "native"}


def kernel_names(fast):
    fast(torch.randn(1, 3, 40, 40))
    return {name: layer.kernel.name for name, layer in layers(fast).items()}


class InvertedResidual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(8, 48, 1), nn.BatchNorm2d(48), nn.ReLU6()),
            *(nn.Conv2d(48, 48, 3, 1, 1, groups=48), nn.BatchNorm2d(48), nn.SiLU()),
            *(nn.Conv2d(48, 8, 1), nn.BatchNorm2d(8)),
        )

    def forward(self, x):
        return x + self.layers(x)


def mobile_net():
    return randomised(nn.Sequential(*residual_net()[:4], InvertedResidual(), InvertedResidual()))


@pytest.mark.parametrize("build", [lambda: residual_net(32), mobile_net])
@pytest.mark.parametrize(
    "others",
    [
        {},
        {"fuse": "on"},
        {"layout": "channels_last"},
        FAST,
        {"fuse": "on", "onednn": "off"},
        FAST | {"tile": 32},
    ],
    ids=str,
)
def test_each_combination_matches_the_original_also_when_copied_or_pickled(build, others):
    model, x = build(), torch.randn(2, 3, 99, 38)
    fast = tuned(model, NATIVE | others)
    for version in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert_served(model, version, x)
    assert_served(model, fast, x.contiguous(memory_format=torch.channels_last))
    assert {layer.kernel.family for layer in layers(fast).values()} == {"native"}


def test_torch_does_none_of_a_fused_nets_arithmetic():
    fast = tuned(residual_net(32), FAST | NATIVE)
    assert_served(residual_net(32), fast, torch.randn(1, 3, 32, 32))
    assert not left_to_torch(fast)


def test_a_pool_that_is_changed_later_is_followed():
    model = mobile_net()
    fast = tuned(model, FAST | NATIVE)
    assert_served(model, fast, torch.randn(1, 3, 40, 40))
    model[3].stride = fast[3].stride = 3
    assert_served(model, fast, torch.randn(1, 3, 40, 40))
    model[3].ceil_mode = fast[3].ceil_mode = True
    assert_served(model, fast, torch.randn(1, 3, 40, 40))


def test_nan_goes_through_chains_and_relu():
    model, x = mobile_net(), torch.randn(1, 3, 64, 64)
    x[0, 1, 5, 5] = math.nan
    with torch.no_grad():
        assert torch.equal(tuned(model, FAST | NATIVE)(x).isnan(), model(x).isnan())


def test_an_input_that_is_too_small_raises_as_in_torch():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2)).eval()
    fast = tuned(model, FAST | NATIVE)
    assert_served(model, fast, torch.randn(1, 3, 8, 8))
    with pytest.raises(RuntimeError, match="too small"):
        fast(torch.randn(1, 3, 3, 3))


def test_one_dimensional_and_oddly_padded_convs():
    model = nn.Sequential(
        nn.Conv1d(2, 16, 4, padding=2, padding_mode="reflect"),
        nn.GELU(),
        nn.Conv1d(16, 16, 5, padding=9, groups=16),
        nn.Linear(45, 7),
    ).eval()
    assert_served(model, tuned(model, FAST | NATIVE), torch.randn(3, 2, 30))


def test_a_hint_picks_a_kernel_only_where_its_knob_is_on():
    model, hints = residual_net(32), {"4.conv1": {"kernel": "winograd4-lean"}}
    assert kernel_names(tuned(model, NATIVE, hints))["4.conv1"] == "winograd4-lean"
    assert kernel_names(tuned(model, {"fuse": "on"}, hints))["4.conv1"] in ("onednn", "torch")


def test_the_winograd_knob_takes_only_the_convs_that_it_names():
    model, hints = (
        residual_net(32),
        {"4.conv1": {"kernel": "winograd2"}, "6.conv1": {"kernel": "torch"}},
    )
    fast = tuned(model, FAST | {"winograd": "on"}, hints)
    names = kernel_names(fast)
    assert [names[name] for name in ("4.conv1", "4.conv2", "6.conv1")] == [
        "winograd2",
        "winograd4",
        "torch",
    ]
    assert_served(model, fast, torch.randn(1, 3, 40, 40))


def missing_library():
    raise Unavailable("the native kernels are not built")


def test_without_the_library_the_knob_is_skipped_with_the_reason(monkeypatch):
    monkeypatch.setattr(library, "load", missing_library)
    assert "not built" in skipped(residual_net(), NATIVE)


def test_a_model_in_another_float_type_is_skipped():
    assert "float32" in skipped(residual_net().double(), NATIVE)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)

    def forward(self, x, mask):
        if x.sum() > 1e9:
            return x
        qkv = self.qkv(x).reshape(x.shape[0], x.shape[1], 3, 2, 8).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], attn_mask=mask).transpose(
            1, 2
        )


def test_attention_reaches_the_native_kernel():
    model = Attention().eval()
    fast = tuned(model, NATIVE | {"fuse": "on"})
    assert_served(model, fast, torch.randn(3, 10, 16), torch.rand(3, 1, 1, 10) < 0.7)
    assert "scaled_dot_product_attention" not in left_to_torch(fast)


def test_results_outlive_later_calls_from_any_thread_and_mode():
    fast = tuned(mobile_net(), FAST | NATIVE)
    images = [torch.randn(1, 3, 8 * size, 30) for size in range(1, 7)]
    with torch.inference_mode():
        expected = [fast(x) for x in images]
    fast(images[0])
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(fast, images * 10))
    assert all(map(torch.equal, outputs, expected * 10))


@pytest.mark.parametrize(
    "settings", [{"padding": 1}, {"output_padding": 1}, {"dilation": 2}, {"groups": 2}, {}], ids=str
)
def test_any_transposed_conv_stays_right(settings):
    grow = nn.ConvTranspose2d(8, 6, 2, 2, bias=False, **settings)
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), grow).eval()
    assert_served(model, tuned(model, NATIVE), torch.randn(2, 3, 5, 6))


def test_a_pickled_model_works_where_the_library_is_missing(monkeypatch):
    cases = [
        (mobile_net(), FAST | NATIVE, [torch.randn(1, 3, 40, 40)]),
        (Attention().eval(), NATIVE, [torch.randn(3, 10, 16), torch.zeros(10, 10)]),
    ]
    saved = [pickle.dumps(tuned(model, knobs)) for model, knobs, _ in cases]
    monkeypatch.setattr(library, "load", missing_library)
    for (model, _, inputs), data in zip(cases, saved, strict=True):
        assert_same(model, pickle.loads(data), *inputs)
