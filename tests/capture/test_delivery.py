"""What a recipe under `torchmedic run` does to the models within one process."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import save
from served import FAST, Net, image, is_rewritten, write_recipe
from torch import nn
from ways import start_watching

import torchmedic
from torchmedic.catalog.recipe import load_recipe


class Original(Net):
    """The same model, under a name that the recipe does not have."""


@pytest.fixture(params=[FAST, {"dtype": "bfloat16"}], ids=["exact", "lossy"])
def close(request, watching, capsys):
    """Starts to watch, and gives the comparison that the recipe allows."""
    path = write_recipe(Path("torchmedic.toml"), Net(), knobs=request.param)
    start_watching(nn.Identity(), recipe=load_recipe(path), recipe_path=path)
    limits = {"atol": 2e-2, "rtol": 0} if "dtype" in request.param else {}
    yield lambda got, expected: torch.testing.assert_close(got, expected, **limits)
    assert "failed" not in capsys.readouterr().err


@pytest.fixture
def models(close):
    model, original = Net().eval(), Original().eval()
    close(model.encode(image()), original.encode(image()))
    assert is_rewritten(model) and not is_rewritten(original)
    return model, original


def same(got, expected):
    torch.testing.assert_close(got, expected, atol=0, rtol=0)


def test_a_method_that_was_looked_up_early_is_served_from_its_first_call(close):
    model = Net().eval()
    forward = model.forward
    with torch.inference_mode():
        forward(image()), forward(image())
    assert torchmedic.stats(model).whole == 2


def test_another_structure_is_left_alone(close):
    model = Net(width=5)
    model.encode(image())
    assert not is_rewritten(model)


def test_a_method_may_call_eval_itself(close):
    model = Net()
    for _ in range(2):
        close(model.encode(image()), Original().encode(image()))
    assert torchmedic.stats(model).whole == 2


def test_eval_is_never_called_for_the_program(close):
    model = Net()
    with torch.no_grad():
        model(image()), model(image())
    assert all(module.training for module in model.modules())
    assert model.norm.num_batches_tracked == 2


def test_a_missing_no_grad_is_served(models, close):
    model, original = models
    for seed in range(4):
        output = model(image(seed))
        close(output, original(image(seed)))
        assert output.requires_grad
    assert torchmedic.stats(model).whole == 5


def test_gradients_of_an_input_and_of_a_hooked_activation_are_the_originals(models, close):
    x = image().requires_grad_()
    same(*(torch.autograd.grad(each(x).sum(), x) for each in models))
    seen = []
    for each in models:
        each.up.register_forward_hook(lambda module, args, output: seen.append(output))
        score = each(image()).sum()
        seen[-1] = torch.autograd.grad(score, seen[-1])
    close(*seen)


def test_the_model_may_be_loaded_converted_and_wrapped(models, close):
    for each in models:
        each.load_state_dict(Original(seed=1).state_dict())
    close(*(each.encode(image()) for each in models))
    for each in models:
        each.double().forward = lambda x, inner=each.forward: inner(x) + 1
    close(*(each.encode(image().double()) for each in models))


def test_what_is_saved_or_copied_holds_the_original_weights_and_nothing_of_ours(models, close):
    model, original = models
    assert save(model.state_dict()) == save(original.state_dict())
    assert b"torchmedic" not in pickle.dumps(model)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        close(twin.encode(image()), original.encode(image()))
        assert is_rewritten(twin)


def test_the_programs_own_apply_is_the_only_one(models, close):
    model, original = models
    for fast in torchmedic.apply(model), torchmedic.apply(Net(), inplace=True):
        close(fast.encode(image()), original.encode(image()))
        assert torchmedic.stats(fast).fast == 1
    close(model.encode(image()), original.encode(image()))


def test_threads_may_make_the_first_call_together(close):
    model, expected, start = Net().eval(), Original().encode(image()), threading.Barrier(6)

    def serve(_):
        start.wait()
        for _ in range(10):
            close(model.encode(image()), expected)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(serve, range(6)))
    assert torchmedic.stats(model).whole


def test_apply_picks_the_models_table(tmp_path):
    path = write_recipe(tmp_path / "recipe.toml", Net(width=5), Net())
    text = path.read_text().replace("[models.Net.knobs]", '[models.Net.knobs]\ndtype = "bfloat16"')
    path.write_text(text)
    narrow, wide = (torchmedic.apply(Net(width), path) for width in (5, 8))
    assert is_rewritten(wide)
    assert (narrow.head.bias.dtype, wide.head.bias.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(wide(image()), Net().encode(image()))
    with pytest.raises(torchmedic.TorchmedicError, match="a Net with other modules"):
        torchmedic.apply(Net(width=6), path)
    with pytest.raises(torchmedic.TorchmedicError, match=r"no table for a Linear\n.*its Net"):
        torchmedic.apply(Net().head, path)
