import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from nets import (
    FAST,
    Block,
    assert_same,
    assert_served,
    layers,
    left_to_torch,
    randomised,
    residual_net,
    skipped,
    tuned,
    versions,
)
from torch import nn

from torchmedic.kernels.onednn import operators as onednn
from torchmedic.kernels.onednn.packing import PackedWeight
from torchmedic.worker.profile.onednn_log import listening

pytestmark = pytest.mark.skipif(not onednn.supports(torch.float32), reason="needs oneDNN")

COMBINATIONS = [
    FAST,
    FAST | {"winograd": "on", "tile": 32},
    {"layout": "channels_last"},
    {"prepack": "on"},
    {"fuse": "on"},
    {"fuse": "on", "onednn": "off"},
    {"winograd": "on"},
    {"layout": "blocked"},
    {"layout": "blocked", "fuse": "on", "prepack": "on"},
    {"denormals": "flush"},
]


@pytest.mark.parametrize("knobs", COMBINATIONS, ids=str)
def test_each_combination_matches_the_original_also_when_copied_or_pickled(knobs):
    model, x = residual_net(32), torch.randn(2, 3, 99, 38)
    fast = tuned(model, knobs)
    for version in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert_same(model, version, x)
    assert_same(model, fast, x.contiguous(memory_format=torch.channels_last))


def test_a_fused_residual_net_runs_no_separate_norm_add_or_relu():
    fast = tuned(residual_net(), FAST)
    assert_served(residual_net(), fast, torch.randn(1, 3, 32, 32))
    assert not left_to_torch(fast) & {"batch_norm", "add", "add_", "relu", "relu_"}
    assert [layer.kernel.family for layer in layers(fast).values()] == ["onednn"] * 8


ACTIVATIONS = [nn.ReLU6(), nn.Hardtanh(-0.3, 0.2), nn.LeakyReLU(0.2), nn.SiLU(True), nn.GELU()]
ACTIVATIONS += [nn.GELU("tanh"), nn.Hardswish(), nn.Hardsigmoid(), nn.Sigmoid(), nn.Tanh()]


@pytest.mark.parametrize("onednn", ["on", "off"])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_each_activation_is_absorbed(activation, onednn):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), activation, nn.Linear(6, 5), activation).eval()
    fast = tuned(model, {"fuse": "on", "onednn": onednn})
    assert_served(model, fast, 8 * torch.randn(2, 3, 8, 8))
    assert "fuse" in versions(fast)[0].lowered.effects


CONVS = [
    (nn.Conv1d(4, 6, 3, 2, 1), (2, 4, 17)),
    (nn.Conv1d(4, 6, 4, padding="same", padding_mode="circular"), (2, 4, 17)),
    (nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"), (2, 4, 9, 8)),
    (nn.Conv2d(4, 6, (2, 3), padding="same", dilation=(1, 2)), (2, 4, 9, 8)),
    (nn.Conv2d(4, 6, (3, 1), (2, 1), (0, 2), groups=2), (2, 4, 9, 8)),
    (nn.Conv2d(4, 4, 3, groups=4), (4, 9, 8)),
    (nn.Conv3d(4, 6, 3, padding=(1, 0, 2)), (1, 4, 5, 6, 7)),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("knobs", [FAST, {"prepack": "on"}, {"layout": "channels_last"}], ids=str)
@pytest.mark.parametrize(("conv", "shape"), CONVS, ids=repr)
def test_convs_keep_their_padding_rank_and_groups(conv, shape, knobs):
    model = nn.Sequential(conv, nn.ReLU()).eval()
    assert_served(model, tuned(model, knobs), torch.randn(shape))


@pytest.mark.parametrize("knobs", [FAST, {"prepack": "on"}, {"layout": "channels_last"}], ids=str)
@pytest.mark.parametrize(("taps", "stride", "padding"), [(3, 2, 1), (5, 3, 0), (2, 4, 0)])
def test_a_one_channel_conv_is_right_at_every_width(knobs, taps, stride, padding):
    """oneDNN's channels-last kernel gives garbage where the output is one column wide."""
    model = nn.Sequential(nn.Conv2d(1, 16, (3, taps), (1, stride), padding), nn.ReLU()).eval()
    fast = tuned(model, knobs)
    for width in reversed(range(taps - 2 * padding, 10)):
        assert_served(model, fast, torch.randn(2, 1, 128, width))


def test_blocked_keeps_reflected_padding():
    reflecting = nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect")
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.SiLU(), reflecting, nn.Conv2d(4, 4, 3)).eval()
    assert_served(model, tuned(model, {"layout": "blocked"}), torch.randn(1, 4, 9, 9))


class Custom(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.a, self.b = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)
        self.bn, self.block = nn.BatchNorm2d(4), Block(4)
        self.calls, self.run = [], forward

    def forward(self, x):
        return self.block(self.run(self, x))


def used_after_the_add(self, x):
    skip = self.a(x)
    return (self.b(x) + skip) * skip


def viewed_before_the_add(self, x):
    skip = self.a(x)
    view = skip[:, :1]
    return (self.b(x) + skip) * view


def added_in_place_to_an_alias(self, x):
    skip = self.a(x)
    view = skip[:, :1]
    skip += self.b(x)
    return skip * view


def counts_its_calls(self, x):
    self.calls.append(1)
    return self.bn(self.a(x)) * len(self.calls)


def adds_to_a_size(self, x):
    rows = more = x.shape[2]
    more += 2
    return self.bn(self.a(x)) * rows / more


TRICKY = [
    used_after_the_add,
    viewed_before_the_add,
    added_in_place_to_an_alias,
    counts_its_calls,
    adds_to_a_size,
    lambda self, x: self.bn(self.a(x)) + self.a(x),
    lambda self, x: (lambda y: self.bn(y) + y)(self.a(x)),
    lambda self, x: self.a(x) + x,
    lambda self, x: (lambda y: self.b(y) + y)(self.a(x)),
    lambda self, x: self.b(x.mean((2, 3), keepdim=True)) + x,
    lambda self, x: torch.add(self.a(x), self.b(x), alpha=2),
    lambda self, x: F.conv2d(self.bn(self.a(x)), self.a.weight, padding=1),
    lambda self, x: self.bn(self.a(x)) if x.sum() > 0 else self.b(x),
]


@pytest.mark.parametrize("forward", TRICKY)
def test_aliases_reuse_and_side_effects_survive_fusing(forward):
    model = randomised(Custom(forward))
    fast = tuned(model, FAST)
    assert model.calls == []
    for sign in (1, -1):
        x = sign * torch.rand(2, 4, 6, 6)
        assert_same(model, fast, x)
        kept = x.contiguous(memory_format=torch.channels_last)
        model(x), fast(kept)
        assert torch.equal(kept, x)
    assert "block.conv1" in layers(fast)  # Whatever surrounds it.


def test_a_norm_after_a_linear_is_folded_only_over_the_features():
    model = randomised(
        nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.ReLU())
    )
    for shape in [2, 4], [2, 4, 4]:
        assert_served(model, tuned(model, {"fuse": "on"}), torch.randn(shape))


def test_excepted_layers_stay_as_they_are_and_ties_and_hooks_hold():
    model = nn.Sequential(*[nn.Linear(4, 4) for _ in range(5)]).eval()
    model[0].register_forward_hook(lambda module, args, output: output * 2)
    model[2].weight = model[1].weight
    fast = tuned(model, {"prepack": "on"}, {"3": {"rewrite": False}})
    assert_served(model, fast, torch.randn(3, 4))
    assert list(layers(fast)) == ["0", "1", "2", "4"]
    assert fast[2].weight is fast[1].weight


def test_a_widened_model_keeps_its_own_type_outside():
    model, x = nn.Sequential(nn.Linear(8, 8)).half().eval(), torch.randn(2, 8).half()
    output = tuned(model, {"dtype": "float32"})(x)
    assert torch.equal(output, copy.deepcopy(model).float()(x.float()).half())
    assert model[0].weight.dtype == torch.float16


@pytest.mark.parametrize("knobs", [{"layout": "channels_last"}, {"tile": 8}], ids=str)
def test_a_knob_with_nothing_to_act_on_says_so(knobs):
    assert "no " in skipped(nn.Sequential(nn.Linear(4, 4), nn.Softmax(1)), knobs)


@pytest.mark.parametrize("kernel", ["onednn", "conv", "torch"])
@pytest.mark.parametrize("shape", [(5,), (1, 5), (2, 3, 5), (0, 5)])
def test_each_linear_kernel_takes_any_rank(kernel, shape):
    model = nn.Sequential(nn.Linear(5, 7), nn.GELU(), nn.Linear(7, 1)).eval()
    hints = {"0": {"kernel": kernel, "shape": [4, 5]}}
    fast = pickle.loads(pickle.dumps(tuned(model, {"prepack": "on", "fuse": "on"}, hints)))
    x = torch.randn(shape)
    torch.testing.assert_close(fast(x), model(x), check_stride=0 not in shape)


class NormThenActivation(nn.BatchNorm2d):
    """As model libraries write it: a rank check, the functional norm, and the activation."""

    def forward(self, x):
        torch._assert(x.ndim == 4, f"got {x.ndim} dimensions")
        terms = self.running_mean, self.running_var, self.weight, self.bias
        return F.silu(F.batch_norm(x, *terms, False, 0.1, self.eps))


def test_a_norm_that_is_written_out_is_folded_too():
    model = randomised(nn.Sequential(nn.Conv2d(3, 4, 3), NormThenActivation(4, eps=0.1)))
    fast = tuned(model, FAST)
    assert_served(model, fast, torch.randn(2, 3, 6, 6))
    assert not left_to_torch(fast) & {"batch_norm", "silu"}


@pytest.mark.parametrize(
    ("layer", "kernel", "shape"),
    [
        (nn.Conv2d(256, 256, 3, padding=1), "onednn", lambda n: (1, 256, n, 20)),
        (nn.Linear(384, 1536), "conv", lambda n: (1, 16 * n, 384)),
    ],
)
@pytest.mark.parametrize("threads", [1, 2])
def test_no_size_makes_onednn_convert_one_packing_into_another(
    layer, kernel, shape, threads, monkeypatch
):
    def watched(x, weight, *rest):
        with listening() as read:
            output = conv(x, weight, *rest)
            ran.extend(event for event in read() if weight.is_mkldnn and event.action == "exec")
        return output

    conv, ran = onednn.conv, []
    monkeypatch.setattr(onednn, "conv", watched)
    model, before = nn.Sequential(layer).eval(), torch.get_num_threads()
    knobs = {"prepack": "on"}
    fast = tuned(model, knobs, {"0": {"kernel": kernel, "shape": shape(8)}})
    torch.set_num_threads(threads)
    try:
        for n in (4, 8, 13, 18, 28, 31):
            assert_same(model, fast, torch.randn(shape(n)))
    finally:
        torch.set_num_threads(before)
    assert threads != before or "convolution" in {event.primitive for event in ran}
    assert ("reorder", "simple:any") not in {(event.primitive, event.kernel) for event in ran}


def test_a_packing_that_suits_no_input_gives_the_same_result(monkeypatch):
    monkeypatch.setattr(PackedWeight, "_suits", lambda *_: False)
    model = residual_net(32)
    assert_served(model, tuned(model, FAST), torch.randn(1, 3, 99, 38))
