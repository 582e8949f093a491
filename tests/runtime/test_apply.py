import ctypes
import functools
import gc
import os
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from nets import (
    FAST,
    apply,
    assert_same,
    assert_served,
    layers,
    left_to_torch,
    residual_net,
    versions,
)
from torch import nn

import torchmedic
from torchmedic.catalog.recipe import Recipe, load_recipe, save_recipe
from torchmedic.core.machine import cpu_name
from torchmedic.records.run import Variant
from torchmedic.runtime.fork import end_threads_before_fork
from torchmedic.runtime.structure import structure_hash

X = torch.randn(1, 3, 32, 32)


def applied(model, knobs=FAST, hints=None, **verified):
    info = {
        "cpu": cpu_name(),
        "torch": str(torch.__version__),
        "inputs": ["1x3x16..64x32:float32"],
    }
    info["structure"] = structure_hash(model)
    save_recipe(Recipe(Variant(knobs, hints or {}), info | verified), Path("recipe.toml"))
    return torchmedic.apply(model, "recipe.toml")


def test_the_users_model_is_untouched():
    model = residual_net().train()
    before = {name: (t.clone(), t.stride()) for name, t in model.state_dict().items()}
    structure = repr(model)
    applied(model)(X)
    assert (model.training, repr(model)) == (True, structure)
    for name, tensor in model.state_dict().items():
        assert torch.equal(tensor, before[name][0])
        assert tensor.stride() == before[name][1]
    assert all(weight.requires_grad for weight in model.parameters())


def test_the_copy_shares_the_memory_of_the_weights_until_it_is_written_to():
    model = residual_net(32)
    fast = applied(model)
    assert_served(model, fast, X)
    ours, theirs = fast[4].conv1.weight, model[4].conv1.weight
    assert ours.const_data_ptr() == theirs.const_data_ptr()
    ours.data.zero_()
    assert theirs.any()
    assert_same(residual_net(32), model, X)


def test_the_copy_can_be_trained_loaded_and_converted():
    twin, fast = residual_net(), applied(residual_net())
    assert_served(twin, fast, X)
    for model in twin, fast:
        model.train()(X).square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert_same(twin.eval(), fast.eval(), X)
    fast.load_state_dict(residual_net().state_dict())
    assert_served(residual_net(), fast, X)
    with pytest.warns(UserWarning, match="outside"):
        assert_same(residual_net().double(), fast.double(), X.double())


def test_another_structure_is_refused():
    applied(residual_net())
    with pytest.raises(torchmedic.TorchmedicError, match="other modules or parameter shapes"):
        torchmedic.apply(residual_net(16), "recipe.toml")


def test_an_unverified_input_warns_once():
    fast = applied(residual_net())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fast(torch.randn(1, 3, 64, 32))
        assert not caught
        fast(torch.randn(1, 3, 65, 32)), fast(torch.randn(2, 3, 20, 32))
    [warning] = caught
    assert "1x3x65x32" in str(warning.message)
    assert warning.filename == __file__


def test_another_cpu_torch_or_process_gets_one_warning():
    with pytest.warns(UserWarning, match="Other CPU.*torch 1.0.*cache=7.*torchmedic run") as caught:
        applied(residual_net(), FAST | {"cache": 7}, cpu="Other CPU", torch="1.0")
    assert len(caught) == 1


@pytest.mark.parametrize("knobs", [FAST, {"onednn": "off", "denormals": "flush"}], ids=str)
def test_threads_may_call_it_at_once(knobs):
    model = residual_net()
    fast = applied(model, knobs)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: assert_same(model, fast, torch.randn(1, 3, n, 32)), range(16, 40)))
    assert torch.backends.mkldnn.enabled


@dataclass(frozen=True)
class Maps:
    levels: list
    name: str


class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.lock, self.classes = nn.Conv2d(3, 4, 3), threading.Lock(), ["a", "b"]

    def forward(self, x, *, scale=1):
        maps = self.conv(x) * scale
        return Maps([maps, {"pixels": maps.permute(0, 2, 3, 1)}], "pyramid")


def test_nested_outputs_keep_their_types_and_strides():
    model = Pyramid().eval()
    hints = {"": {"output_order": [[0, 1, 2, 3], [0, 3, 1, 2]]}}
    fast = applied(model, {"layout": "channels_last"}, hints)
    got, expected = fast(X, scale=2), model(X, scale=2)
    assert (type(got), got.name, fast.classes) == (Maps, "pyramid", ["a", "b"])
    torch.testing.assert_close(got.levels, expected.levels, check_stride=True)


def test_a_recipe_of_format_1_still_opens_whole_and_applies():
    path = Path(__file__).parents[1] / "data" / "recipe-1.toml"
    recipe = load_recipe(path)
    assert recipe.variant.knobs == FAST | {"winograd": "on", "tile": 32, "cache": 128}
    assert recipe.variant.layers["4.conv1"] == {"shape": [1, 32, 8, 8], "kernel": "winograd2"}
    assert (len(recipe.variant.layers), len(recipe.verified)) == (5, 8)
    with pytest.warns(UserWarning, match="cache=128"):
        fast = torchmedic.apply(model := residual_net(32), path)
    assert_same(model, fast, X)


def test_a_recipe_of_format_2_opens_whole_and_applies():
    path = Path(__file__).parents[1] / "data" / "recipe-2.toml"
    recipe = load_recipe(path)
    assert (recipe.format, recipe.verified["tied"]) == (2, [[[0, 2], [0, 3]]])
    assert recipe.variant.layers["4.conv1"]["kernel"] == "from_another_machine"
    with pytest.warns(UserWarning, match="from_another_machine"):
        fast = torchmedic.apply(model := residual_net(32), path)
    assert_same(model, fast, X)
    with pytest.warns(UserWarning, match="tied"):
        fast(torch.randn(1, 3, 16, 32))
    with pytest.raises(torchmedic.TorchmedicError, match="dtypes"):
        torchmedic.apply(model.half(), path)


@pytest.mark.parametrize("shape", [[], [1, 5, 8, 8], [1, 3, 10**9, 10**9]])
def test_a_shape_that_the_layer_cannot_take_does_no_harm(shape):
    model = nn.Sequential(nn.Conv2d(3, 4, 3))
    assert_served(model, apply(model, {"prepack": "on"}, {"0": {"shape": shape}}), X)


def test_without_onednn_it_warns_and_stays_right(monkeypatch):
    monkeypatch.setattr("torchmedic.kernels.onednn.operators.supports", lambda dtype: False)
    model = residual_net()
    with pytest.warns(UserWarning, match="prepack=on has no effect.*lacks the oneDNN") as caught:
        fast = apply(model, FAST)
    assert len(caught) == 1
    assert_served(model, fast, X)


def test_it_needs_nothing_that_windows_lacks(monkeypatch):
    model = residual_net()
    apply(model, FAST)(X)  # Imports come first, since torch's own depend on the platform.
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(ctypes, "CDLL", None)
    monkeypatch.delattr(os, "register_at_fork")
    end_threads_before_fork.cache_clear()
    assert_same(model, apply(model, FAST), X)
    end_threads_before_fork.cache_clear()


@pytest.mark.filterwarnings("error")
def test_a_hint_for_a_kernel_whose_knob_is_off_is_silent():
    model = residual_net(32)
    assert_same(model, apply(model, FAST, {"4.conv1": {"kernel": "winograd4"}}), X)


def test_a_bias_with_a_stride_is_read_rightly():
    model = nn.Sequential(nn.Linear(8, 6), nn.ReLU()).eval()
    model[0].bias = nn.Parameter(torch.randn(6, 2)[:, 0])
    assert_same(model, apply(model, {"prepack": "on", "fuse": "on"}), torch.randn(3, 8))


def test_in_place_it_tunes_the_model_itself_and_can_be_applied_again():
    model, twin = residual_net(), residual_net()
    assert apply(model, FAST, inplace=True) is model
    assert_served(twin, model, X)
    assert "batch_norm" not in left_to_torch(model)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    with pytest.raises(torchmedic.TorchmedicError, match="already"):
        apply(model, FAST)
    apply(model, {"dtype": "bfloat16"}, inplace=True)
    with pytest.raises(RuntimeError, match="save the original"):
        model.state_dict()


def test_saving_gives_the_originals_weights():
    fast = apply(residual_net(), FAST)
    fast(X)
    gc.collect()
    torch.testing.assert_close(fast.state_dict(), residual_net().state_dict(), rtol=0, atol=0)
    assert_same(residual_net()[:2], fast[:2], X)


def test_a_hook_gets_the_layout_of_the_original():
    fast = apply(residual_net(), FAST)
    fast[4].conv1.register_forward_hook(
        lambda module, args, output: output.view(-1).view_as(output)
    )
    assert_same(residual_net(), fast, X)


class Recorder:
    def __init__(self):
        self.outputs = []

    def record(self, module, args, output):
        self.outputs.append(output)


def test_hooks_that_were_there_before_report_to_the_users_own_objects():
    model, recorder, outputs = residual_net(), Recorder(), []
    model[1].register_forward_hook(recorder.record)
    model[2].register_forward_hook(functools.partial(lambda to, *rest: to.append(1), outputs))
    apply(model, FAST)(X)
    assert len(recorder.outputs) == len(outputs) == 1


def test_where_a_copy_would_not_be_faithful_the_original_runs():
    model, features = residual_net(), {}
    model.features = features
    model[3].register_forward_hook(lambda module, args, output: features.update(pool=output))
    with pytest.warns(UserWarning, match="cannot be copied faithfully.*inplace=True"):
        assert apply(model, FAST) is model
    with pytest.raises(torchmedic.TorchmedicError, match="inplace=True"):
        apply(model.train(), FAST)
    apply(model, FAST, inplace=True)(X)
    assert "pool" in features and versions(model)


def test_a_model_that_was_built_in_inference_mode_is_tuned_too():
    with torch.inference_mode():
        for inplace in (False, True):
            fast = apply(residual_net(), FAST, inplace=inplace)
            assert_served(residual_net(), fast, X)
            assert len(layers(fast)) == 8


def test_a_parametrized_recurrent_layer_is_copied():
    model = nn.utils.parametrizations.weight_norm(nn.GRU(4, 6), "weight_hh_l0").eval()
    fast = apply(model, {})
    assert fast is not model
    assert_same(model, fast, torch.randn(5, 1, 4))


class Forces(nn.Sequential):
    def forward(self, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(super().forward(x).sum(), x)[0]


def test_a_model_may_take_gradients_within_its_forward():
    model = Forces(residual_net()).eval()
    torch.testing.assert_close(apply(model, FAST)(X), model(X))


@pytest.mark.filterwarnings("ignore")
def test_torchs_own_tools_see_plain_operators():
    model = residual_net()
    fast, other = apply(model, FAST), torch.randn(1, 3, 32, 32)
    assert_same(model, torch.jit.trace(fast, X, check_trace=False), other)
    torch.testing.assert_close(torch.compile(fast, backend="eager")(other), model(other))
    torch.testing.assert_close(torch.vmap(fast)(other[None])[0], model(other))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("freeze", [torch.jit.script, torch.fx.symbolic_trace])
def test_a_scripted_or_traced_model_is_taken(freeze):
    model = freeze(residual_net())
    assert_same(model, apply(model, {"denormals": "flush"}), X)


def bits_after_doubling():
    subnormal = torch.ones(2**18, dtype=torch.int32).view(torch.float32)
    return set((subnormal * 2).view(torch.int32).unique().tolist())


def test_denormals_are_flushed_on_every_thread_and_restored():
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(2)
        assert bits_after_doubling() == {2}  # The pool is running before the mode is set.
        with pytest.raises(KeyError), torchmedic.flush_denormals():
            with torchmedic.flush_denormals():
                assert bits_after_doubling() == {0}
            torch.set_num_threads(3)  # A thread that starts now inherits the mode.
            assert bits_after_doubling() == {0}
            raise KeyError
        assert bits_after_doubling() == {2}
    finally:
        torch.set_num_threads(threads)
