"""Rewrites that language models need: GPT-2's Conv1D, tied heads and 16-bit weights."""

import copy
import gc
import math

import pytest
import torch
from torch import nn
from torchmedic.kernels.native.rms_norm import RmsNorm

import torchmedic
from torchmedic.catalog.recipe import Recipe, save_recipe
from torchmedic.kernels.native import library
from torchmedic.records.run import Variant
from torchmedic.runtime.tuning import plan_of, stats, tune

generators = pytest.importorskip("generators")
pytestmark = pytest.mark.skipif(not library.is_available(), reason="needs the native kernels")
NATIVE = {"kernels": "native", "fuse": "on"}


def kernels_of(model):
    return {layer.name: layer.kernel for layer in plan_of(model).packed_layers()}


def logits_of(model, request):
    output = model.generate(**request, return_dict_in_generate=True, output_logits=True)
    return torch.stack(output.logits)


@pytest.mark.parametrize("knobs", [NATIVE, {"prepack": "on"}, NATIVE | {"layout": "channels_last"}])
def test_gpt2s_conv1d_layers_run_on_kernels(knobs):
    torch.manual_seed(0)
    model, requests = generators.gpt2()
    tuned = tune(model, Variant(knobs, {"transformer.h.0.mlp.c_fc": {"shape": [1, 1, 32]}}))
    if "prepack" in plan_of(tuned).skipped:
        pytest.skip("needs oneDNN")
    for request in requests:
        torch.testing.assert_close(
            logits_of(tuned, request), logits_of(model, request), atol=1e-4, rtol=0
        )
    families = {n: k.family for n, k in kernels_of(tuned).items() if ".c_" in n}
    assert len(families) == 4
    if "fuse" in knobs:
        assert kernels_of(tuned)["transformer.h.0.mlp.c_fc"].activation.name == "gelu"
    assert set(families.values()) == {"native" if "kernels" in knobs else "onednn"}
    assert stats(tuned).fallback == 0


def test_a_conv1ds_weight_comes_back_from_its_kernel_the_right_way_round():
    model, _ = generators.gpt2()
    expected = copy.deepcopy(model.transformer.h[0].mlp.c_fc.weight)
    tuned = tune(model, Variant(NATIVE))
    del model
    gc.collect()
    assert torch.equal(tuned.transformer.h[0].mlp.c_fc.weight + 0, expected)


def test_conv1d_layers_are_quantised():
    torch.manual_seed(0)
    model, _ = generators.gpt2()
    tuned = tune(model, Variant({"quantize": "int8"}))
    name, x = "transformer.h.0.mlp.c_fc", torch.randn(2, 32)
    assert kernels_of(tuned)[name].name == "int8"
    with torch.no_grad():
        expected = model.get_submodule(name)(x)
        torch.testing.assert_close(tuned.get_submodule(name)(x), expected, atol=0.1, rtol=0)


@pytest.mark.parametrize("inplace", [False, True])
def test_a_bfloat16_checkpoint_in_float32_keeps_its_weights_in_16_bits(inplace):
    torch.manual_seed(0)
    model, requests = generators.llama()
    expected = logits_of(model, requests[1])
    tuned = tune(model, Variant(NATIVE), inplace=inplace)
    torch.testing.assert_close(logits_of(tuned, requests[1]), expected, atol=1e-4, rtol=0)
    kernels = kernels_of(tuned)
    assert {kernel.name for kernel in kernels.values()} == {"native-bfloat16-weights"}
    assert "lm_head" in kernels
    assert tuned.lm_head.weight is tuned.model.embed_tokens.weight


def test_a_write_to_the_embeddings_reaches_the_head_that_is_tied_to_them():
    model, _ = generators.llama()
    tuned = tune(model, Variant(NATIVE), inplace=True)
    with torch.no_grad():
        tuned.model.embed_tokens.weight.zero_()
        with pytest.warns(UserWarning, match="weights or settings have changed"):
            assert not tuned.lm_head(torch.ones(1, 32)).any()


def test_a_model_that_computes_in_bfloat16_runs_on_native_kernels():
    torch.manual_seed(0)
    model, requests = generators.llama("bfloat16", max_new_tokens=1)
    tuned = tune(model, Variant(NATIVE))
    assert {kernel.family for kernel in kernels_of(tuned).values()} == {"native"}
    expected = logits_of(model, requests[0])
    assert (logits_of(tuned, requests[0]) - expected).abs().max() < 0.03 * expected.abs().max()


@pytest.mark.filterwarnings("error:torchmedic")
def test_a_recipe_for_generate_does_not_take_a_step_for_an_unverified_input(tmp_path):
    model, requests = generators.llama()
    verified = {"calls": ["generate"], "inputs": ["input_ids=1x3:int64"]}
    save_recipe(Recipe(Variant(NATIVE), verified), tmp_path / "recipe.toml")
    tuned = torchmedic.apply(model, tmp_path / "recipe.toml")
    assert torch.equal(tuned.generate(**requests[0]), model.generate(**requests[0]))


class Norm(nn.Module):
    def __init__(self, power=2, dim=-1, other=False):
        super().__init__()
        self.power, self.dim, self.other, self.eps = power, dim, other, 1e-3

    def forward(self, x):
        scaled = x + 1 if self.other else x
        return scaled * torch.rsqrt(x.pow(self.power).mean(self.dim, keepdim=True) + self.eps)


@pytest.mark.parametrize("settings", [{}, {"power": 4}, {"dim": 0}, {"other": True}])
def test_only_an_rms_norm_runs_on_that_kernel(settings, monkeypatch):
    inputs, run = [], RmsNorm.run
    monkeypatch.setattr(RmsNorm, "run", lambda kernel, x: inputs.append(x) or run(kernel, x))
    model = nn.Sequential(nn.Linear(8, 8), Norm(**settings)).eval()
    tuned, x = tune(model, Variant(NATIVE)), torch.randn(3, 8)
    torch.testing.assert_close(tuned(x), model(x))
    assert len(inputs) == (0 if settings else 1)
    model[1].eps = tuned[1].eps = 0.5
    torch.testing.assert_close(tuned[1](x.double().T), model[1](x.double().T))
    torch.testing.assert_close(tuned(x), model(x))


class Gelu(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        inner = math.sqrt(2.0 / math.pi)
        return 0.5 * x * (1.0 + torch.tanh(inner * (x + self.factor * torch.pow(x, 3.0))))


@pytest.mark.parametrize(("factor", "activation"), [(0.044715, "gelu"), (0.05, "none")])
def test_only_gelus_own_formula_is_fused_as_gelu(factor, activation):
    model = nn.Sequential(nn.Linear(8, 8), Gelu(factor)).eval()
    tuned, x = tune(model, Variant(NATIVE)), 3 * torch.randn(5, 8)
    torch.testing.assert_close(tuned(x), model(x))
    assert kernels_of(tuned)["0"].activation.name == activation
