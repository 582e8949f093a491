"""Whole models under kernels=native."""

import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from nets import FAST, assert_same, operators_run, randomised, residual_net, skipped, tuned
from torch import nn
from torchmedic.runtime.native.chains import ChainedLayers

from torchmedic.core.errors import Unavailable
from torchmedic.kernels.native import library
from torchmedic.records.run import Variant
from torchmedic.runtime.tuning import plan_of, tune

pytestmark = pytest.mark.skipif(not library.is_available(), reason="the kernels are not built")
NATIVE = {"kernels": "native"}


def kernel_names(fast):
    return {layer.name: layer.kernel.name for layer in plan_of(fast).packed_layers()}


def chains(fast):
    origins = plan_of(fast).origins
    return {part: origin for part, origin in origins.items() if type(part) is ChainedLayers}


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
        assert_same(model, version, x)
    assert_same(model, fast, x.contiguous(memory_format=torch.channels_last))
    assert {layer.kernel.family for layer in plan_of(fast).packed_layers()} == {"native"}


def test_torch_does_none_of_a_fused_nets_arithmetic():
    fast = tuned(residual_net(32), FAST | NATIVE)
    ran = operators_run(lambda: fast(torch.randn(1, 3, 32, 32)))
    assert not [
        name for name in ran if any(word in name for word in ("conv", "pool", "add", "relu"))
    ]


def test_a_chain_stands_for_the_same_layers_of_the_original():
    model = mobile_net()
    found = chains(tuned(model, FAST | NATIVE))
    assert [origin.name for origin in found.values()] == ["0", "4.layers.0", "5.layers.0"]
    for (chain, origin), channels in zip(found.items(), (3, 8, 8), strict=True):
        x = torch.randn(1, channels, 150, 140).contiguous(memory_format=torch.channels_last)
        inputs = [x] if channels == 3 else [x, x]
        with torch.no_grad():
            torch.testing.assert_close(chain(*inputs), origin.twin(model)(*inputs))


def test_a_pool_that_is_changed_later_is_followed():
    model = mobile_net()
    fast = tuned(model, FAST | NATIVE)
    model[3].stride = fast[3].stride = 3
    assert_same(model, fast, torch.randn(1, 3, 40, 40))
    model[3].ceil_mode = fast[3].ceil_mode = True
    assert_same(model, fast, torch.randn(1, 3, 40, 40))


def test_nan_goes_through_chains_and_relu():
    model, x = mobile_net(), torch.randn(1, 3, 64, 64)
    x[0, 1, 5, 5] = math.nan
    with torch.no_grad():
        assert torch.equal(tuned(model, FAST | NATIVE)(x).isnan(), model(x).isnan())


def test_an_input_that_is_too_small_raises_as_in_torch():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2)).eval()
    with pytest.raises(RuntimeError, match="too small"):
        tuned(model, FAST | NATIVE)(torch.randn(1, 3, 3, 3))


def test_one_dimensional_and_oddly_padded_convs():
    model = nn.Sequential(
        nn.Conv1d(2, 16, 4, padding=2, padding_mode="reflect"),
        nn.GELU(),
        nn.Conv1d(16, 16, 5, padding=9, groups=16),
        nn.Linear(45, 7),
    ).eval()
    assert_same(model, tuned(model, FAST | NATIVE), torch.randn(3, 2, 30))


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
    assert_same(model, fast, torch.randn(1, 3, 40, 40))


def missing_library():
    raise Unavailable("the native kernels are not built")


def test_without_the_library_the_knob_is_skipped_with_the_reason(monkeypatch):
    monkeypatch.setattr(library, "load", missing_library)
    assert "not built" in skipped(residual_net(), FAST | NATIVE)


def test_a_model_in_another_float_type_is_skipped():
    assert "float32" in skipped(residual_net().double(), NATIVE)


class Attention(nn.Module):
    def __init__(self, traceable):
        super().__init__()
        self.qkv, self.traceable = nn.Linear(16, 48), traceable

    def forward(self, x, mask):
        if not self.traceable and x.sum() > 1e9:
            return x
        qkv = self.qkv(x).reshape(x.shape[0], x.shape[1], 3, 2, 8).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], attn_mask=mask).transpose(
            1, 2
        )


@pytest.mark.parametrize("traceable", [True, False])
def test_attention_reaches_the_native_kernel(traceable):
    model = Attention(traceable).eval()
    fast = tune(model, Variant(NATIVE | {"fuse": "on"}))
    x, mask = torch.randn(3, 10, 16), torch.rand(3, 1, 1, 10) < 0.7
    assert_same(model, fast, x, mask)
    assert not [name for name in operators_run(lambda: fast(x, mask)) if "attention" in name]


def test_an_error_in_an_attention_module_leaves_no_mode_behind():
    fast = tuned(Attention(traceable=False).eval(), NATIVE)
    with pytest.raises(RuntimeError):
        fast(torch.randn(3, 10, 5), None)
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_a_pickled_model_works_where_the_library_is_missing(monkeypatch):
    cases = [
        (mobile_net(), FAST | NATIVE, [torch.randn(1, 3, 40, 40)]),
        (Attention(traceable=False).eval(), NATIVE, [torch.randn(3, 10, 16), torch.zeros(10, 10)]),
    ]
    saved = [pickle.dumps(tuned(model, knobs)) for model, knobs, _ in cases]
    monkeypatch.setattr(library, "load", missing_library)
    for (model, _, inputs), data in zip(cases, saved, strict=True):
        assert_same(model, pickle.loads(data), *inputs)
