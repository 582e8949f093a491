"""Small, ordinary models on which a drop-in replacement can easily go wrong."""

import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from nets import FAST, apply, assert_same, assert_served, layers, randomised
from torch import nn

import torchmedic

LINEAR = {"fuse": "on", "prepack": "on"}
pytestmark = pytest.mark.filterwarnings("ignore:torchmedic.*(plain torch|(fuse|tile)=.* no effect)")


def conv_block(channels_in, channels_out):
    conv = nn.Conv2d(channels_in, channels_out, 3, padding=1)
    return nn.Sequential(conv, nn.BatchNorm2d(channels_out), nn.ReLU())


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.LayerNorm(32), nn.Linear(32, 4)).eval()


class Embedder(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(*conv_block(3, 8), nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 2, 1))
        self.features = {}

        def save(module, args, output):
            self.features["pool"] = output

        self.net[3].register_forward_hook(save)
        self.net.eval()(torch.zeros(1, 3, 8, 8))

    def forward(self, x):
        self.net(x)
        return self.features["pool"].flatten(1)


@pytest.mark.parametrize("knobs", [{}, FAST], ids=str)
def test_a_hook_that_closes_over_the_model_writes_to_the_tuned_one(knobs):
    model = randomised(Embedder())
    before, fast = model.features["pool"], apply(model, knobs)
    fast(torch.randn(1, 3, 8, 8))
    assert model.features["pool"] is before
    for scale in (1, 9):
        assert_same(model, fast, scale * torch.randn(1, 3, 8, 8))
    assert ("net.0" in layers(fast)) == bool(knobs)


class FillsZeros(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.box = conv_block(3, 8), nn.Linear(8, 4)

    def forward(self, x):
        out = torch.zeros(1, 6)
        out[:, :4] = self.box(self.body(x).mean((2, 3)))
        return out


def test_a_fresh_tensor_is_fresh_on_every_call():
    model = randomised(FillsZeros())
    fast, images = apply(model, FAST), [torch.randn(1, 3, 8, 8) * k for k in range(1, 21)]
    call = torch.no_grad()(lambda x: fast(x))
    call(images[0])
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(call, images))
    torch.testing.assert_close(outputs, [model(x) for x in images], rtol=1e-4, atol=1e-4)
    assert list(layers(fast)) == ["body.0", "box"]


class KeepsSkip(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.skips = conv_block(3, 4), conv_block(4, 4), {}

    def forward(self, x):
        self.skips["a"] = x = self.a(x)
        return self.b(x)


class UsesSkip(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = KeepsSkip()

    def forward(self, x, scale=1.0):
        return (self.backbone(x) + self.backbone.skips["a"]) * scale


@pytest.mark.parametrize("warm", [False, True])
def test_a_store_into_a_dict_is_kept(warm):
    model = randomised(UsesSkip())
    if warm:
        model(torch.zeros(1, 3, 8, 8))
    fast = apply(model, FAST)
    assert_same(model, fast, torch.randn(1, 3, 8, 8))
    assert list(layers(fast)) == ["backbone.a.0", "backbone.b.0"]


class PadsWithZero(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 8)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)

    def forward(self, ids):
        return self.encoder(self.embed(ids), src_key_padding_mask=ids == 0).mean(1)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_the_fast_path_switch_keeps_the_zeros_at_padded_positions():
    model, ids = PadsWithZero().eval(), torch.randint(1, 50, (4, 12))
    ids[1:, 5:] = 0
    assert_same(model, apply(model, {"fastpath": "off"}), ids)


def test_the_fast_path_switch_reads_a_float_mask_as_training_does():
    model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    x, bias = torch.randn(2, 5, 8), torch.randn(5, 5)
    with torch.no_grad():
        torch.testing.assert_close(apply(model, {"fastpath": "off"})(x, bias), model(x, bias))


class SkipsMasking(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(100, 8)

    def forward(self, ids, attention_mask):
        hidden = self.embed(ids)
        if attention_mask.all():
            return hidden.mean(1)
        return (hidden * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)


def test_a_runtime_follows_a_branch_on_the_data():
    model = SkipsMasking().eval()
    fast = apply(model, {"runtime": "onnxruntime"}, inputs=["1x8:int64", "1x8:int64"])
    for length in range(1, 9):
        mask = (torch.arange(8) < length).long()[None]
        assert_same(model, fast, torch.randint(100, (1, 8)), mask)
    assert (torchmedic.stats(fast).fast, torchmedic.stats(fast).fallback) == (2, 14)


class TurnsPortraits(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3, stride=2)

    def forward(self, x):
        if x.shape[2] > x.shape[3]:
            x = x.transpose(2, 3).flip(3)
        return self.conv(x).relu().amax((2, 3))


def test_a_runtime_follows_a_branch_on_the_sizes():
    model = TurnsPortraits().eval()
    fast = apply(model, {"runtime": "onnxruntime"}, inputs=["1x3x8..32x8..32:float32"])
    for size in [(24, 12), (12, 24), (9, 9)]:
        assert_same(model, fast, torch.randn(1, 3, *size))
    assert torchmedic.stats(fast).fast == 4


class TwoLengths(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.memory = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)

    def forward(self, query, memory):
        return self.query(query) + self.memory(memory).sum(1, keepdim=True)


def test_each_bucketed_input_keeps_its_own_length():
    model, seen = TwoLengths().eval(), []
    fast = apply(model, {"bucket": "pow2"}, inputs=["1x8..64x4:float32"] * 2)
    fast.query.register_forward_pre_hook(lambda module, args: seen.append(args[0].shape[1]))
    for one, other in [(30, 10), (20, 30), (10, 60)]:
        assert_same(model, fast, torch.randn(1, one, 4), torch.randn(1, other, 4))
    assert seen == [32, 32, 32, 32, 16, 16]


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp, self.temperature = mlp(), 1.0
        self.config = types.SimpleNamespace(softmax=False)

    def forward(self, x):
        y = self.mlp(x) / self.temperature
        return y.softmax(-1) if self.config.softmax else y


@pytest.mark.parametrize("knobs", [{}, LINEAR], ids=str)
def test_attributes_that_are_set_later_take_effect(knobs):
    model, x = Tempered().eval(), torch.randn(2, 16)
    fast = apply(model, knobs)
    model.temperature = fast.temperature = 0.1
    assert_same(model, fast, x)
    model.config.softmax = fast.config.softmax = True
    assert_same(model, fast, x)


class CausalWithoutMask(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(8, 24), nn.Sequential(nn.Linear(8, 8), nn.GELU())

    def forward(self, x, mask):
        query, key, value = self.qkv(x).chunk(3, -1)
        mixed = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None)
        return self.out(mixed)


def test_a_required_argument_may_be_none():
    model, x = CausalWithoutMask().eval(), torch.randn(1, 5, 8)
    fast = apply(model, LINEAR)
    for mask in (torch.ones(5, 5, dtype=torch.bool), None):
        torch.testing.assert_close(fast(x, mask), model(x, mask))
    assert torchmedic.stats(fast).whole == 2


class AlwaysOnBatchStatistics(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[1].train(True)
        return self


@pytest.mark.parametrize("knobs", [{}, FAST], ids=str)
def test_a_model_in_training_mode_behaves_as_after_its_own_eval(knobs):
    model = AlwaysOnBatchStatistics(*conv_block(3, 4), nn.Dropout())
    fast = apply(model, knobs)
    assert model[3].training
    assert_same(model.eval(), fast.eval(), torch.randn(2, 3, 8, 8))


@pytest.mark.parametrize("knobs", [{}, LINEAR], ids=str)
@pytest.mark.parametrize("when", ["before", "after"])
def test_dropout_that_the_user_keeps_on_stays_on(knobs, when):
    model = nn.Sequential(nn.Linear(8, 64), nn.Dropout(), nn.ReLU(), nn.Linear(64, 1)).eval()
    model[1].train(when == "before")
    fast, x = apply(model, knobs), torch.randn(1, 8)
    if when == "after":
        model[1].train()
        fast[1].train()
    outputs = []
    for version in (model, fast):
        torch.manual_seed(0)
        outputs.append(torch.cat([version(x) for _ in range(5)]))
    torch.testing.assert_close(*outputs)
    assert outputs[1].std() > 0


class ClampsInPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3)

    def forward(self, x):
        y = self.a(x)
        y.clamp_(-20, 20)
        return self.b(y)


def test_an_in_place_statement_reaches_a_blocked_tensor():
    model = ClampsInPlace().eval()
    assert_served(model, apply(model, {"layout": "blocked"}), 255 * torch.rand(1, 3, 9, 9))


def test_new_weights_never_give_a_mixture():
    model, x = mlp(), torch.randn(2, 16)
    fast = apply(model, LINEAR)
    new = {name: torch.randn_like(tensor) for name, tensor in model.state_dict().items()}
    assert_served(model, fast, x)
    model.load_state_dict(new)
    for call in (lambda: fast(x), lambda: fast[2](torch.randn(2, 32))):
        with pytest.raises(RuntimeError, match="weights have changed"):
            call()


class Divides(nn.Module):
    def forward(self, x):
        return x / x


@pytest.mark.parametrize("knobs", [FAST, {"layout": "blocked"}, FAST | {"tile": 8}], ids=str)
@pytest.mark.parametrize("activation", [nn.ReLU(), nn.ReLU6(), nn.Hardsigmoid()], ids=repr)
@pytest.mark.parametrize("cause", ["nan", "inf", "0/0", "weight"])
def test_a_nan_is_never_turned_into_a_number(knobs, activation, cause):
    first = Divides() if cause == "0/0" else nn.Identity()
    layers = nn.Conv2d(3, 4, 3), activation, nn.MaxPool2d(2), nn.Conv2d(4, 4, 1), nn.ReLU()
    model, x = nn.Sequential(first, *layers).eval(), torch.randn(1, 3, 40, 8)
    if cause == "weight":
        model[1].weight.data[0, 0, 0, 0] = torch.nan
    else:
        x[0, :, 3, 3] = {"nan": torch.nan, "inf": torch.inf, "0/0": 0}[cause]
    expected = model(x)
    assert not expected.isfinite().all() or cause == "inf"
    fast = apply(model, knobs)
    fast(torch.rand_like(x) + 1)
    torch.testing.assert_close(fast(x), expected, equal_nan=True)
    assert torchmedic.stats(fast).whole == 2


def test_autocast_is_honoured():
    model, x = mlp(), torch.randn(2, 16)
    fast = apply(model, LINEAR)
    with torch.autocast("cpu", torch.bfloat16), pytest.warns(UserWarning, match="autocast"):
        torch.testing.assert_close(fast(x), model(x))
    assert_same(model, fast, x)
    assert torchmedic.stats(fast).reasons == {"autocast is on": 1}


IN_A_PROCESS_OF_ITS_OWN = """
import os, signal, torch, torchmedic
from torch import nn

torch.manual_seed(0)

# Padding as wide as the input crashes oneDNN's channels-last conv.
torch.set_num_threads(1)
model = nn.Sequential(nn.Conv2d(32, 32, 1, 2, 1, 2, bias=False), nn.ReLU()).eval()
fast = torchmedic.apply(model, "recipe.toml")
for x in [torch.randn(1, 32, 13, 8), *(torch.randn(1, 32, n, 1) for n in range(1, 16))]:
    torch.testing.assert_close(fast(x), model(x))

# Load, apply and fork, as gunicorn --preload does.
torch.set_num_threads(2)
model = nn.Sequential(nn.Conv2d(64, 128, 3), nn.BatchNorm2d(128), nn.ReLU()).eval()
fast = torchmedic.apply(model, "recipe.toml")
if not (child := os.fork()):
    signal.alarm(30)
    fast(torch.randn(1, 64, 32, 32))
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_neither_wide_padding_nor_a_fork_stops_the_process():
    Path("recipe.toml").write_text(
        'format = 1\n[knobs]\nfuse = "on"\nprepack = "on"\nlayout = "channels_last"\n'
    )
    done = subprocess.run([sys.executable, "-c", IN_A_PROCESS_OF_ITS_OWN], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
