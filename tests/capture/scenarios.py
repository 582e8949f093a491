"""What programs do with a model. `test_delivery.py` runs each of these under `torchmedic run`.

`Original` is the same model under a name that the recipe does not have, and so is the reference.
"""

import contextlib
import copy
import gc
import io
import json
import pickle
import sys
import threading
import traceback
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save
from served import Net, image, is_rewritten
from torch import nn

import torchmedic

LOSSY = "lossy" in sys.argv
# Under a lossy recipe, a rewritten model agrees only this closely. A restored one is exact.
CLOSE = {"atol": 2e-2, "rtol": 0} if LOSSY else {}
SCENARIOS = {}


class Original(Net):
    pass


def scenario(function):
    SCENARIOS[function.__name__] = function


def same(a, b):
    torch.testing.assert_close(a, b, atol=0, rtol=0)


def close(a, b):
    torch.testing.assert_close(a, b, **CLOSE)


@contextlib.contextmanager
def one_warning(text):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield
    assert len(seen) == 1 and text in str(seen[0].message), [str(w.message) for w in seen]


def warmed():
    """A rewritten model, and its reference."""
    model, original = Net().eval(), Original().eval()
    with torch.no_grad():
        close(model(image()), original(image()))
    assert is_rewritten(model) and not is_rewritten(original)
    return model, original


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters()}


@scenario
def the_first_call_is_already_fast():
    model, _ = warmed()
    with torch.inference_mode():
        model.forward(image())
    assert torchmedic.stats(model).fast == 2
    assert all(weight.requires_grad for weight in model.parameters())


@scenario
def a_method_that_was_looked_up_early_reaches_the_fast_layers():
    model = Net().eval()
    forward = model.forward
    with torch.no_grad():
        forward(image()), forward(image())
    assert torchmedic.stats(model).fast == 2


@scenario
def another_structure_is_left_alone():
    model = Net(width=5).eval()
    model.encode(image())
    assert not is_rewritten(model)


@scenario
def a_method_may_call_eval_itself():
    model = Net()
    for _ in range(2):
        close(model.encode(image()), Original().encode(image()))
    assert torchmedic.stats(model).fast == (1 if LOSSY else 2)


@scenario
def eval_is_never_called_for_the_program():
    model = Net()
    with one_warning("training mode"), torch.no_grad():
        model(image()), model(image())
    assert all(module.training for module in model.modules()) and not is_rewritten(model)
    assert model.norm.num_batches_tracked == 2
    model.eval().encode(image())
    assert is_rewritten(model)


@scenario
def a_mode_that_nothing_reads_does_not_matter():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU())
    with torch.no_grad():
        model(image())
    assert is_rewritten(model) and model.training


@scenario
def training_gets_the_original():
    model, original = warmed()
    with one_warning("training mode"):
        for each in model, original:
            each.conv.requires_grad_(False)
            optimizer = torch.optim.SGD([p for p in each.parameters() if p.requires_grad], 0.1)
            torch.manual_seed(1)
            for step in range(2):
                each.train()(image(step)).sum().backward()
                optimizer.step()
    same(model.state_dict(), original.state_dict())
    same(model.encode(image()), original.encode(image()))


@scenario
def a_missing_no_grad_is_fast_or_pointed_out():
    model, original = Net().eval(), Original().eval()
    with one_warning("torch.no_grad()") if LOSSY else contextlib.nullcontext():
        for seed in range(4):
            output = model(image(seed))
            close(output, original(image(seed)))
            assert output.requires_grad
    assert LOSSY or (torchmedic.stats(model).fast, torchmedic.stats(model).fallback) == (3, 0)


@scenario
def a_backward_pass_after_the_first_call_is_exact():
    model, original = warmed()
    with one_warning("gradients"):
        for each in model, original:
            each(image()).square().sum().backward()
            each(image(1)).square().sum().backward()
    same(gradients(model), gradients(original))


@scenario
def a_backward_pass_through_fast_calls_is_exact():
    model, original = warmed()
    with one_warning("gradients"):
        for each in model, original:
            each(image())
            first, second = each(image(1)), each(image(2))
            assert is_rewritten(model) == (each is model and not LOSSY)
            (first.mul_(2).sum() + second.sum()).backward()
    same(gradients(model), gradients(original))


@scenario
def gradients_of_an_input_are_exact():
    model, original = warmed()
    x = image().requires_grad_()
    with one_warning("an input requires them"):
        same(*(torch.autograd.grad(each(x).sum(), x) for each in (model, original)))


@scenario
def gradients_of_a_hooked_activation_are_exact():
    model, original = warmed()
    seen = []
    with one_warning("hooks"):
        for each in model, original:
            each.up.register_forward_hook(lambda module, args, output: seen.append(output))
            score = each(image()).sum()
            seen[-1] = torch.autograd.grad(score, seen[-1])
    same(*seen)


@scenario
def converting_gets_the_original():
    model, original = warmed()
    assert is_rewritten(model.to("cpu").float())
    with one_warning("converted"), torch.no_grad():
        same(model.double()(image().double()), original.double()(image().double()))


@scenario
def loading_gets_the_original():
    model, _ = warmed()
    other = Original(seed=1)
    with one_warning("loaded weights"):
        model.load_state_dict(other.state_dict())
        same(model.encode(image()), other.encode(image()))


@scenario
def writing_to_a_weight_gets_the_original():
    for write in (
        lambda weight: weight.data.zero_(),
        lambda weight: setattr(weight, "data", torch.zeros(weight.shape)),
        nn.init.zeros_,
    ):
        model, original = warmed()
        with one_warning("written to its weights"):
            write(model.conv.weight), write(original.conv.weight)
            same(model.encode(image()), original.encode(image()))


@scenario
def saving_writes_the_original_weights():
    model, original = warmed()
    assert save(model.state_dict()) == save(original.state_dict())
    close(model.encode(image()), original.encode(image()))
    assert is_rewritten(model)


@scenario
def a_pickle_or_a_copy_holds_nothing_of_ours():
    model, original = warmed()
    assert b"torchmedic" not in pickle.dumps(model)
    model.encode(image())
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    model.encode(image())
    for twin in copy.deepcopy(model), torch.load(file, weights_only=False):
        same(twin.state_dict(), original.state_dict())
        close(twin.encode(image()), original.encode(image()))
        assert is_rewritten(twin)


@scenario
def torchscript_gets_the_original():
    model, original = warmed()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        same(torch.jit.script(model)(image()), original(image()))
        model(image())
        traced = torch.jit.trace(model, image(), check_trace=not LOSSY)
        same(traced(image(1)), original(image(1)))


@scenario
def torch_compile_works_before_and_after_the_rewrite():
    model, original = Net().eval(), Original().eval()
    with torch.no_grad():
        for _ in range(0 if LOSSY else 2):  # Once is enough, and compiling is slow.
            torch.compiler.reset()
            close(torch.compile(model, backend="eager")(image()), original(image()))
            model(image())
            assert is_rewritten(model)


@scenario
def the_programs_own_apply_is_the_only_one():
    model, original = warmed()
    fast = torchmedic.apply(model, "recipe.toml")
    close(fast.encode(image()), original.encode(image()))
    same(model.encode(image()), original.encode(image()))
    assert torchmedic.stats(fast).fast == 1
    model = torchmedic.apply(Net(), "recipe.toml", inplace=True)
    close(model.encode(image()), original.encode(image()))


@scenario
def threads_may_make_the_first_call_together():
    for model in Net(), Net().eval():
        expected, start = Original().encode(image()), threading.Barrier(6)

        def serve(number, model=model, expected=expected, start=start):
            start.wait()
            for step in range(10):
                close(model.encode(image()), expected)
                if (number, step) == (0, 5):
                    assert b"torchmedic" not in pickle.dumps(model)
            return number or is_rewritten(model)

        with ThreadPoolExecutor(6) as pool:
            assert all(pool.map(serve, range(6)))


@scenario
def a_wrapper_that_the_program_puts_around_forward_stays():
    model, original = warmed()
    for each in model, original:
        each.forward = lambda x, inner=each.forward: inner(x) + 1
    close(model.encode(image()), original.encode(image()))
    with one_warning("loaded weights"):
        model.load_state_dict(original.state_dict())
    same(model.encode(image()), original.encode(image()))


@scenario
def a_model_may_be_made_in_inference_mode():
    with torch.inference_mode():
        model = Net().eval()
    close(model.encode(image()), Original().encode(image()))
    assert is_rewritten(model)


@scenario
def a_model_is_freed_like_any_other():
    model = weakref.ref(warmed()[0])
    gc.collect()
    assert model() is None


if __name__ == "__main__":
    warnings.filterwarnings("error", "torchmedic")
    failures = {}
    for name, function in SCENARIOS.items():
        try:
            function()
        except Exception:
            failures[name] = traceback.format_exc()
    Path("failures.json").write_text(json.dumps(failures))
