"""Rewrites that language models need: GPT-2's Conv1D, tied heads and 16-bit weights."""

import math

import pytest
import torch
from nets import apply, assert_served, layers, tuned
from torch import nn

import torchmedic
from torchmedic.catalog.recipe import Recipe, save_recipe
from torchmedic.kernels.native import library
from torchmedic.records.run import Variant

generators = pytest.importorskip("generators")
pytestmark = pytest.mark.skipif(not library.is_available(), reason="needs the native kernels")
NATIVE = {"kernels": "native", "fuse": "on"}


def logits_of(model, request):
    output = model.generate(**request, return_dict_in_generate=True, output_logits=True)
    return torch.stack(output.logits)


@pytest.mark.parametrize("knobs", [NATIVE, {"prepack": "on"}])
def test_gpt2s_conv1d_layers_run_on_kernels(knobs):
    model, requests = generators.gpt2()
    fast = tuned(model, knobs)
    for request in requests:
        got, expected = logits_of(fast, request), logits_of(model, request)
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
    families = [layer.kernel.family for name, layer in layers(fast).items() if ".c_" in name]
    assert families == ["native" if "kernels" in knobs else "onednn"] * 4
    assert torchmedic.stats(fast).fallback == 0


def test_conv1d_layers_are_quantised():
    model, _ = generators.gpt2()
    fast = tuned(model, {"quantize": "int8"})
    name, x = "transformer.h.0.mlp.c_fc", torch.randn(2, 32)
    with torch.no_grad():
        expected = model.get_submodule(name)(x)
        torch.testing.assert_close(fast.get_submodule(name)(x), expected, atol=0.1, rtol=0)
    assert layers(fast)[name].kernel.name == "int8"


def test_a_write_to_the_embeddings_reaches_the_head_that_is_tied_to_them():
    fast = apply(generators.llama()[0], NATIVE)
    with torch.no_grad():
        assert fast.lm_head(torch.ones(1, 32)).any() and "lm_head" in layers(fast)
        fast.model.embed_tokens.weight.zero_()
        assert not fast.lm_head(torch.ones(1, 32)).any()


def test_a_model_that_computes_in_bfloat16_runs_on_native_kernels_and_says_so():
    model, requests = generators.llama("bfloat16", max_new_tokens=1)
    fast, expected = tuned(model, NATIVE), logits_of(model, requests[0])
    with pytest.warns(UserWarning, match="more exactly"):
        assert (logits_of(fast, requests[0]) - expected).abs().max() < 0.03 * expected.abs().max()
    assert {layer.kernel.family for layer in layers(fast).values()} == {"native"}


@pytest.mark.filterwarnings("error:torchmedic")
def test_a_recipe_for_generate_does_not_take_a_step_for_an_unverified_input(tmp_path):
    model, requests = generators.llama()
    verified = {"calls": ["generate"], "inputs": ["input_ids=1x3:int64"]}
    save_recipe(Recipe(Variant(NATIVE), verified), tmp_path / "recipe.toml")
    fast = torchmedic.apply(model, tmp_path / "recipe.toml")
    assert torch.equal(fast.generate(**requests[0]), model.generate(**requests[0]))


class Norm(nn.Module):
    def __init__(self, power=2, dim=-1, other=False):
        super().__init__()
        self.power, self.dim, self.other, self.eps = power, dim, other, 1e-3

    def forward(self, x):
        scaled = x + 1 if self.other else x
        return scaled * torch.rsqrt(x.pow(self.power).mean(self.dim, keepdim=True) + self.eps)


@pytest.mark.parametrize("settings", [{}, {"power": 4}, {"dim": 0}, {"other": True}])
def test_what_only_looks_like_an_rms_norm_keeps_its_meaning(settings):
    model = nn.Sequential(nn.Linear(8, 8), Norm(**settings)).eval()
    fast, x = tuned(model, NATIVE), torch.randn(3, 8)
    assert_served(model, fast, x)
    model[1].eps = fast[1].eps = 0.5
    torch.testing.assert_close(fast[1](x.double().T), model[1](x.double().T))
    assert_served(model, fast, x)


class Gelu(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        inner = math.sqrt(2.0 / math.pi)
        return 0.5 * x * (1.0 + torch.tanh(inner * (x + self.factor * torch.pow(x, 3.0))))


@pytest.mark.parametrize("factor", [0.044715, 0.05])
def test_what_only_looks_like_gelu_keeps_its_meaning(factor):
    model = nn.Sequential(nn.Linear(8, 8), Gelu(factor)).eval()
    assert_served(model, tuned(model, NATIVE), 3 * torch.randn(5, 8))
