import gc
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from nets import FAST, assert_same, residual_net
from torch import nn

import torchmedic
from torchmedic.catalog.recipe import Recipe, load_recipe, save_recipe
from torchmedic.core.machine import cpu_name
from torchmedic.core.records import Variant
from torchmedic.rewrite.structure import structure_hash

X = torch.randn(1, 3, 32, 32)


def applied(model, knobs=FAST, layers=None, **verified):
    info = {
        "cpu": cpu_name(),
        "torch": str(torch.__version__),
        "inputs": ["1x3x16..64x32:float32"],
    }
    info["structure"] = structure_hash(model)
    save_recipe(Recipe(Variant(knobs, layers or {}), info | verified), Path("recipe.toml"))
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


def test_no_second_copy_of_a_repacked_weight_is_kept():
    model = residual_net()
    convs = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    storages = [weakref.ref(conv.weight.untyped_storage()) for conv in convs]
    fast = applied(model)
    fast(X)
    del model, convs
    gc.collect()
    assert [storage() for storage in storages] == [None] * 8


def test_it_is_for_inference_only():
    fast = applied(residual_net())
    assert fast.eval() is fast.to("cpu") is fast
    assert not fast(X).requires_grad
    for misuse in (fast.train, fast.half, lambda: fast(X.clone().requires_grad_())):
        with pytest.raises(RuntimeError, match="for inference"):
            misuse()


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
    layers = {"": {"output_order": [[0, 1, 2, 3], [0, 3, 1, 2]]}}
    fast = applied(model, {"layout": "channels_last"}, layers)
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
