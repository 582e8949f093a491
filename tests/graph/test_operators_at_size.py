"""Programs at the sizes where the executor changes its method, or shares out its work."""

import copy
import math
import random
import re

import pytest
import torch
import torch.nn.functional as F
from lowered_calls import Lowered, chosen_library  # noqa: F401
from torch import nn

import torchmedic
from torchmedic.graph.options import Options
from torchmedic.kernels.native import library
from torchmedic.kernels.native.executor import FLOATS

pytestmark = pytest.mark.skipif(not library.is_available(), reason="the kernels are not built")


@pytest.fixture(params=[1, 3], ids=["1 thread", "3 threads"], autouse=True)
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("transposed", [True, False])
@pytest.mark.parametrize("depth", [70, 800])
def test_products_that_overwrite_their_residuals(dtype, transposed, depth):
    up, down = (torch.randn(s).div(s[0] ** 0.5).to(dtype) for s in ((50, depth), (depth, 50)))
    if transposed:
        up, down = up.T.contiguous().T, down.T.contiguous().T
    bias = torch.randn(depth).to(dtype)

    def blocks(x):
        for _ in range(2):
            x = x * 0.5
            x = x + F.gelu(x @ up + bias) @ down
        return x

    lowered = Lowered(blocks, [torch.randn(6, 50).to(dtype)])
    assert "matmul" in lowered.operators and "add" not in lowered.operators
    for rows in 1, 4, 5, 27, 28, 65, 150:
        assert lowered.check(torch.randn(rows, 50).to(dtype))


class Siblings(nn.Module):
    """Five layers with one input, which is one more than are joined."""

    def __init__(self, depth):
        super().__init__()
        widths = 70, 16, 3, 130, 48
        self.layers = nn.ModuleList(nn.Linear(depth, n, bias=n % 3 > 0) for n in widths)

    def forward(self, x):
        first, second, *others = (layer(x) for layer in self.layers)
        return F.silu(first), second.relu(), *others, x * 2


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("depth", [50, 800])
def test_joined_products(dtype, depth):
    lowered = Lowered(Siblings(depth).to(dtype), [torch.randn(2, 3, depth).to(dtype)])
    assert {"joined_matmul", "matmul"} <= lowered.operators
    for rows in 1, 5, 27, 28, 150, 600:
        assert lowered.check(torch.randn(rows, 1, depth).to(dtype))
    assert lowered(torch.randn(2, 3, depth + 1).to(dtype)) is None


@pytest.mark.parametrize("precision", ["int4", "int8", "int8-weights", "bfloat16"])
def test_joined_quantised_products_give_what_they_give_apart(precision, monkeypatch):
    arguments = Siblings(50), [torch.randn(2, 3, 50)], Options(precision=precision)
    joined = Lowered(*arguments)
    monkeypatch.setattr("torchmedic.graph.lower.join_products", lambda graph: None)
    apart = Lowered(*arguments)
    assert "joined_packed" in joined.operators - apart.operators
    for rows in 1, 7, 150, 600:
        x = torch.randn(rows, 1, 50)
        torch.testing.assert_close(joined(x), apart(x), atol=0, rtol=0)


@pytest.mark.parametrize("pruned", [slice(0, 25), slice(None)])
def test_a_pruned_layer_does_not_spoil_its_quantised_siblings(pruned):
    model, x = Siblings(50).requires_grad_(False), torch.randn(2, 30, 50)
    model.layers[1].weight[:, pruned] = 0
    got, expected = Lowered(model, [x], Options(precision="int8"))(x)[3], model(x)[3]
    assert (got - expected).norm() < 0.025 * expected.norm()


def rotary(x, cos, sin):
    x, half = x.transpose(1, 2), x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], dim=-1) * sin


@pytest.mark.parametrize("dtype", FLOATS)
def test_rotary_embeddings(dtype):
    def draw(batch, tokens, depth, tables):
        angles = torch.randn(tables, 1, tokens, depth)
        parts = torch.randn(batch, tokens, 3, depth), angles.cos(), angles.sin()
        return [each.to(dtype) for each in parts]

    lowered = Lowered(rotary, draw(2, 5, 8, 2))
    assert "rotate" in lowered.operators and "cat" not in lowered.operators
    for sizes in (1, 1, 64, 1), (2, 7, 2, 1), (3, 200, 40, 3):
        assert lowered.check(*draw(*sizes))
    # The halves are uneven, or the tables are larger than the tensor.
    for sizes in (2, 5, 7, 2), (1, 5, 8, 2):
        assert lowered(*draw(*sizes)) is None
        assert Lowered(rotary, draw(*sizes)).check(*draw(*sizes))


def padding_mask(rng, batch, keys, shortest=1):
    lengths = torch.tensor([rng.randint(shortest, keys) for _ in range(batch)])
    mask = (torch.arange(keys) < lengths[:, None])[:, None, None]
    return mask.flip(-1) if rng.random() < 0.5 else mask


MASKS = {
    "none": lambda *_: None,
    "causal": lambda *_: None,
    "padding": lambda rng, batch, queries, keys: padding_mask(rng, batch, keys, shortest=0),
    "window": lambda rng, batch, queries, keys: torch.ones(queries, keys).triu(-3).tril(3).bool(),
    "additive": lambda rng, batch, queries, keys: torch.randn(1, 4, queries, keys),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("key_heads", [4, 2, 1])
@pytest.mark.parametrize("kind", MASKS)
def test_attention(dtype, key_heads, kind):
    rng = random.Random(kind)

    def attend(query, key, value, mask):
        options = {"is_causal": kind == "causal", "enable_gqa": key_heads == 2}
        return F.scaled_dot_product_attention(query, key, value, mask, **options)

    def draw(batch, queries, keys):
        query = torch.randn(batch, queries, 4, 20).to(dtype).transpose(1, 2)
        key, value = (torch.randn(batch, key_heads, keys, 20).to(dtype) for _ in range(2))
        mask = MASKS[kind](rng, batch, queries, keys)
        return query, key, value, mask.to(dtype) if kind == "additive" else mask

    lowered = Lowered(attend, draw(2, 3, 4))
    assert "attention" in lowered.operators
    for queries, keys in (1, 1), (1, 70), (5, 17), (6, 6), (25, 130), (70, 9):
        assert lowered.check(*draw(rng.randint(1, 3), queries, keys))
    query, key, value, mask = draw(2, 3, 4)
    assert not lowered.check(query, key[..., :19], value, mask)
    assert not lowered.check(query, key, value[:, :, :3], mask)
    assert not lowered.check(query[:, :3], *draw(3, 3, 4)[1:])


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(24, 24) for _ in range(8))
        self.norm = nn.LayerNorm(24)

    def forward(self, x, mask):
        for *inputs, output in self.projections[:4], self.projections[4:]:
            heads = [each(x).view(*x.shape[:2], 2, 12).transpose(1, 2) for each in inputs]
            mixed = F.scaled_dot_product_attention(*heads, mask).transpose(1, 2)
            x = self.norm(x + output(mixed.reshape(x.shape)))
        return x[:, 0].clone()


def test_tokens_that_reach_no_output_are_skipped():
    rng = random.Random(0)
    lowered = Lowered(Classifier(), [torch.randn(2, 5, 24), padding_mask(rng, 2, 5)])
    assert "take_rows" in lowered.operators
    for _ in range(20):
        batch, tokens = rng.randint(1, 4), rng.choice([1, 2, 7, 30, 70])
        assert lowered.check(torch.randn(batch, tokens, 24), padding_mask(rng, batch, tokens))


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_cache_grows_by_one_token(dtype):
    def draw(batch, tokens, new=1):
        cache = torch.randn(batch, 3, tokens, 8).to(dtype)
        return cache, torch.randn(batch, new, 3, 8).to(dtype).transpose(1, 2)

    lowered = Lowered(lambda cache, key: torch.cat([cache, key * 2], -2), draw(2, 4))
    assert "append" in lowered.operators
    for sizes in (1, 1), (3, 0), (2, 700):
        assert lowered.check(*draw(*sizes))
    lowered.check(*draw(2, 4, new=2))
    assert not lowered.check(draw(2, 4)[0], draw(3, 4)[1])


def test_small_operators_on_large_tensors():
    def function(x, gate, index):
        y = (x.transpose(1, 2) * gate).contiguous().softmax(-1) + x.mean(1, keepdim=True).mT
        y = F.layer_norm(torch.cat([y[:, index], y.amax(1, keepdim=True)], 1), (130,), eps=1.0)
        return y, F.avg_pool2d(F.group_norm(x.unflatten(2, (-1, 10)), 2), 3, 2, 1)

    def draw(batch, length):
        return torch.randn(batch, 130, length), torch.randn(130), torch.randint(length, (300,))

    lowered = Lowered(function, draw(2, 20))
    assert not lowered.left_to_torch
    # From the second of these on, the threads stay together for the whole program.
    for sizes in (2, 600), (3, 530), (1, 1030), (2, 10):
        assert lowered.check(*draw(*sizes))


def test_group_norm_of_a_large_image_far_from_zero_matches_float64():
    lowered = Lowered(lambda x: F.group_norm(x, 1), [torch.randn(2, 4, 3, 3)])
    x = torch.randn(1, 4, 512, 512) + 30
    torch.testing.assert_close(lowered(x).double(), F.group_norm(x.double(), 1), atol=1e-5, rtol=0)


def test_a_3d_conv_takes_other_sizes():
    lowered = Lowered(nn.Conv3d(3, 4, 3, padding=1), [torch.randn(2, 3, 4, 4, 4)])
    assert lowered.check(torch.randn(1, 3, 2, 7, 5))
    assert not lowered.check(torch.randn(1, 2, 2, 7, 5))


@pytest.mark.parametrize("odd", [0.0, -1e30, math.nan])
def test_winograd_beside_pixels_that_the_trace_did_not_have(odd):
    conv = nn.Conv2d(32, 32, 3, padding=1, bias=False)
    lowered = Lowered(conv, [torch.randn(2, 32, 12, 12)])
    assert lowered.lowered.layers[0].kernel.name.startswith("winograd")
    x = torch.randn(1, 32, 21, 18)
    x[..., 5:11, 3:9] = odd
    output, expected = lowered(x), F.conv2d(x.double(), conv.weight.double(), padding=1)
    size = F.conv2d(x.double().abs(), conv.weight.double().abs(), padding=1)
    assert torch.equal(output.isnan(), expected.isnan())
    assert not ((output - expected).abs() > 1e-5 * size).any()


@torch.no_grad()
def test_a_bad_index_or_shape_raises_what_torch_raises():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Flatten(), nn.Linear(12, 2)).eval()
    good = torch.tensor([[1, 2, 3], [4, 5, 6]])
    untouched = copy.deepcopy(model)
    torchmedic.optimize(model)
    for count, bad in enumerate([good + 3, good - 2, good.repeat(1, 2)], 1):
        model(good)
        assert torchmedic.stats(model).whole == count
        with pytest.raises((IndexError, RuntimeError)) as expected:
            untouched(bad)
        with pytest.raises(expected.type, match=re.escape(str(expected.value))):
            model(bad)
