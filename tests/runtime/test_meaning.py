"""Ordinary programs give what they give without torchmedic, by every way in.

Each gets `tune`, which also warms the model up on the inputs, and asserts that a graph serves them.
"""

import copy
import gc
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from generators import gpt2, llama
from nets import Calls, apply, randomised
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize, prune, vector_to_parameters
from torch.utils.flop_counter import FlopCounterMode

import torchmedic
from torchmedic.runtime.fingerprint import weights_fingerprint

pytestmark = pytest.mark.filterwarnings("ignore")
IMAGE, ROWS, IDS = torch.randn(2, 3, 8, 8), torch.randn(4, 8), torch.arange(9)[None]


def assert_alike(program, way, *arguments):
    def warmed(way):
        def tune(model, *inputs, served="whole"):
            model = way(model) if way else model
            for _ in range(3):
                model(*inputs)
            if way and served:
                assert getattr(torchmedic.stats(model), served) >= 2, torchmedic.stats(model)
            return model

        torch.manual_seed(0)
        return program(tune, *arguments)

    expected = warmed(None)
    torch.testing.assert_close(warmed(way), expected, rtol=1e-4, atol=1e-4, equal_nan=True)


def mlp():
    return nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 3)).eval()


def convs():
    """The second conv is large enough for its weight to be marked, and not digested each time."""
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3)
    return randomised(nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 36, 3)))


def pretrained():
    config = hf.ResNetConfig(embedding_size=16, hidden_sizes=[32], depths=[1], layer_type="basic")
    randomised(hf.ResNetModel(config)).save_pretrained("saved")
    return hf.ResNetModel.from_pretrained("saved")


def shared():
    return convs().share_memory()


def made_in_inference_mode():
    with torch.inference_mode():
        return convs()


def each_tensor(write):
    def change(model):
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.is_floating_point():
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    write(tensor)

    return change


def fused_step(model):
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    torch.optim.Adam(model.parameters(), 0.01, fused=True).step()


def halved(model):
    return {name: (t / 2).to(t.dtype) for name, t in model.state_dict().items()}


def prunes(model):
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            prune.l1_unstructured(module, "weight", 0.5)


def parametrizes(model):
    for module in list(model.modules()):
        if isinstance(module, nn.Conv2d):
            parametrize.register_parametrization(module, "weight", nn.Hardtanh(-0.02, 0.02))


def writes_one_element(model):
    largest = max((w for w in model.parameters() if w.dim() == 4), key=torch.numel)
    largest.data[-1, -1, 1, 1] = 50


WRITES = {
    "in place": each_tensor(lambda tensor: tensor.mul_(0.5)),
    "data.copy_": each_tensor(lambda tensor: tensor.data.copy_(tensor / 2)),
    "data =": each_tensor(lambda tensor: setattr(tensor, "data", tensor / 2)),
    "numpy": each_tensor(lambda tensor: tensor.data.numpy().__imul__(0.5)),
    "dlpack": each_tensor(lambda tensor: torch.from_dlpack(tensor.data).mul_(0.5)),
    "out=": each_tensor(lambda tensor: torch.div(tensor, 2, out=tensor.data)),
    "one element": writes_one_element,
    "statistics": lambda model: [b.data.mul_(2) for b in model.buffers()],
    "fused optimizer": fused_step,
    "load": lambda model: model.load_state_dict(halved(model)),
    "assign": lambda model: model.load_state_dict(halved(model), assign=True),
    "vector": lambda m: vector_to_parameters(torch.rand(10**5) / 99, m.parameters()),
    "prune": prunes,
    "parametrize": parametrizes,
}


@torch.no_grad()
def writes_weights(tune, build, write):
    model = tune(build(), IMAGE)
    write(model)
    return [model(IMAGE)[0] for _ in range(3)]


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_the_weights_takes_effect(way, write):
    assert_alike(writes_weights, way, convs, WRITES[write])


@pytest.mark.parametrize("write", ["data.copy_", "numpy"])
@pytest.mark.parametrize("build", [pretrained, shared, made_in_inference_mode])
def test_a_write_takes_effect_wherever_the_weights_lie(way, build, write):
    assert_alike(writes_weights, way, build, WRITES[write])


@pytest.mark.parametrize("write", ["data.copy_", "numpy", "assign"])
def test_quantised_weights_from_a_checkpoint_follow_a_write(write):
    llama()[0].save_pretrained("saved")
    model, fresh = (hf.LlamaForCausalLM.from_pretrained("saved") for _ in range(2))
    with torch.no_grad():
        before = torchmedic.optimize(model, quantize="int8")(IDS).logits
        assert torchmedic.stats(model).whole == 1
        WRITES[write](model), WRITES[write](fresh)
        after = model(IDS).logits
        assert torch.equal(after, torchmedic.optimize(fresh, quantize="int8")(IDS).logits)
    assert not torch.allclose(before, after)


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("write", ["in place", "assign"])
def test_a_lossy_recipe_does_not_quantise_other_weights(write, warm):
    model, twin = convs(), convs()
    twin.load_state_dict(model.state_dict())
    knobs = {"kernels": "native", "quantize": "int8"}
    apply(model, knobs, inplace=True, weights=weights_fingerprint(model))
    with torch.no_grad():
        assert not warm or not torch.allclose(model(IMAGE), twin(IMAGE), atol=1e-5)
        WRITES[write](model), WRITES[write](twin)
        with pytest.warns(UserWarning, match="measured on other weights"):
            torch.testing.assert_close(model(IMAGE), twin(IMAGE))
    assert torchmedic.stats(model).whole == 1 + warm


PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function


@program
@torch.no_grad()
def writes_through_an_array_that_it_has_kept(tune):
    model = tune(convs(), IMAGE)
    array, outputs = model[3].weight.data.numpy(), []
    for _ in range(3):
        array[0] += 0.1
        outputs += [model(IMAGE), model(IMAGE)]
    return outputs


def actor(model, pipe):
    while pipe.recv():
        with torch.no_grad():
            pipe.send(model(IMAGE).tolist())


@program
@torch.no_grad()
def publishes_weights_to_a_forked_actor(tune):
    model, context = tune(shared(), IMAGE), torch.multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=actor, args=(model, theirs), daemon=True)
    process.start()
    theirs.close()
    answers = []
    for _ in range(2):
        ours.send(True)
        answers.append(ours.recv())
        model.load_state_dict(convs().state_dict())
    ours.send(False), process.join()
    return answers


@program
@torch.no_grad()
def merges_a_lora_adapter(tune):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj", "up_proj"], init_lora_weights=False)
    model = tune(peft.get_peft_model(llama()[0], lora).eval(), IDS)
    with model.disable_adapter():
        without = model(IDS).logits
    return without, model(IDS).logits, model.merge_and_unload()(IDS).logits


@program
@torch.no_grad()
def resizes_the_vocabulary(tune):
    model = tune(gpt2()[0], IDS)
    model.resize_token_embeddings(120, mean_resizing=False)
    return model(IDS + 100).logits, model(IDS).logits


@program
def forgets_no_grad_on_a_transformer_encoder(tune):
    def tag(self, frames, padding):
        return self.encoder(self.linear(frames), src_key_padding_mask=padding).amax(1)

    layer = nn.TransformerEncoderLayer(4, 2, 16, batch_first=True)
    inputs = torch.randn(2, 6, 4), torch.arange(6) >= torch.tensor([[6], [2]])
    model = tune(Calls(tag, encoder=nn.TransformerEncoder(layer, 1)), *inputs)
    with torch.no_grad():
        nested = [model(*inputs) for _ in range(3)]
    return nested, model(*inputs), model.requires_grad_(False)(*inputs), model(*inputs)


def partial_conv(self, x, mask):
    valid = self.count(mask)
    holes = valid == 0
    return (self.conv(x * mask) / valid.masked_fill(holes, 1)).masked_fill(holes, 0), holes


@program
@torch.no_grad()
def divides_by_a_conv_that_is_exactly_zero(tune):
    conv, count = (nn.Conv2d(32, 32, 3, padding=1, bias=False) for _ in range(2))
    nn.init.ones_(count.weight)
    x, mask = torch.randn(1, 32, 32, 32), torch.ones(1, 32, 32, 32)
    model = tune(Calls(partial_conv, conv=conv, count=count), x, mask)
    mask[..., 9:22, 9:22] = 0
    return model(x, mask)


@program
@torch.no_grad()
def fills_pixels_with_a_huge_value_or_nan(tune):
    x = torch.randn(1, 32, 32, 32)
    model = tune(nn.Sequential(nn.Conv2d(32, 32, 3, padding=1)).eval(), x)
    return [model(x.index_fill(3, torch.tensor(9), fill))[..., 11:] for fill in (1e30, torch.nan)]


def forces(self, positions):
    positions = positions.detach().requires_grad_()
    return -torch.autograd.grad(self.energy(positions).sum(), positions)[0]


@program
def differentiates_within_forward(tune):
    return tune(Calls(forces, energy=mlp()), ROWS, served=None)(ROWS)


@program
def hooks_a_parameters_gradient(tune):
    model = tune(mlp(), ROWS)
    model[0].weight.register_hook(lambda gradient: 0.1 * gradient)
    model(ROWS).sum().backward()
    return [weight.grad for weight in model.parameters()]


@program
def hooks_a_modules_gradient(tune):
    model = tune(mlp(), ROWS)
    model[2].register_full_backward_hook(lambda module, inputs, outputs: (inputs[0].relu(),))
    [model(ROWS) for _ in range(3)][-1].sum().backward()
    return [weight.grad for weight in model.parameters()]


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: -gradient)


@program
def has_a_backward_of_its_own(tune):
    model = Calls(lambda self, x: self.head(Reversed.apply(self.body(x))))
    model.body, model.head = mlp(), nn.Linear(3, 2)
    model = tune(model.eval(), ROWS, served=None)
    model(ROWS).sum().backward()
    return model.body[0].weight.grad, model.head.weight.grad


@program
def takes_a_third_derivative(tune):
    model = tune(mlp(), ROWS)
    value, weights = model(ROWS).square().mean(), list(model.parameters())
    for _ in range(3):
        gradients = torch.autograd.grad(value, weights, create_graph=True, materialize_grads=True)
        value = sum(each.square().mean() for each in gradients)
    return gradients


@program
def differentiates_by_an_input_and_writes_to_the_output(tune):
    x = ROWS.clone().requires_grad_()
    model = tune(mlp(), x * 2)
    first, second = model(x * 2), model(x * 3)
    (first.mul_(2).relu_().sum() + second.sum()).backward(retain_graph=True)
    second.sum().backward()
    return x.grad, model[0].weight.grad


@program
def updates_a_buffer_before_the_backward_pass(tune):
    model = Calls(lambda self, x: self.body(x - self.mean), body=mlp(), mean=torch.ones(8))
    model = tune(model, ROWS)
    loss = model(ROWS).sum()
    model.mean.lerp_(ROWS.mean(0), 0.5)
    loss.backward()
    return model.body[0].weight.grad


@program
def trains_and_validates(tune):
    with torch.no_grad():
        model = tune(convs(), IMAGE)
    optimizer, outputs = torch.optim.SGD(model.parameters(), 0.001), []
    for _ in range(3):
        model.train()(IMAGE).square().mean().backward()
        optimizer.step()
        with torch.no_grad():
            outputs += [model.eval()(IMAGE), model(IMAGE)]
    return outputs, model.state_dict()


@program
def transforms_with_torch_func(tune):
    model, func = tune(mlp(), ROWS[0]), torch.func
    weights = {name: weight * 2 for name, weight in model.named_parameters()}
    with forward_ad.dual_level():
        dual = forward_ad.unpack_dual(model(forward_ad.make_dual(ROWS[0], ROWS[1])))
    results = [each(model)(ROWS[0]) for each in (func.jacrev, func.jacfwd, func.hessian)]
    swapped = [func.functional_call(model, weights, ROWS[0]) for _ in range(3)]
    return *results, dual.tangent, func.vmap(model)(ROWS), swapped, model(ROWS[0])


@program
@torch.no_grad()
def is_traced_scripted_and_exported(tune):
    model = tune(convs(), IMAGE)
    frozen = torch.jit.trace(model, IMAGE), torch.jit.script(model), torch.fx.symbolic_trace(model)
    return [each(-IMAGE) for each in (*frozen, torch.export.export(model, (IMAGE,)).module())]


@program
@torch.no_grad()
def is_compiled(tune):
    model = tune(Calls(lambda self, x: self.body(x) + 1, body=mlp()), ROWS)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    return compiled(-ROWS), model(ROWS), compiled(ROWS)


@program
@torch.no_grad()
def is_copied_and_saved(tune):
    model, file = tune(convs(), IMAGE), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    copies += (torch.load(file, weights_only=False),)
    model[3].weight.zero_()
    return [each(IMAGE) for each in (*copies, *copies, model, copy.copy(model))]


@program
@torch.no_grad()
def runs_under_modes(tune):
    model = tune(convs(), IMAGE)
    with FlopCounterMode(display=False) as counter:
        model(IMAGE)
    with torch.autocast("cpu", torch.bfloat16):
        half = model(IMAGE)
    with torch.inference_mode():
        inferred = [model(IMAGE).is_inference() for _ in range(3)]
    return counter.get_total_flops(), half, inferred, model(IMAGE).is_inference()


@program
@torch.no_grad()
def patches_a_class_a_function_and_a_layer(tune):
    model, outputs = tune(mlp(), ROWS), []
    for owner, name in (
        (nn.Linear, "forward"),
        (F, "linear"),
        (torch, "tanh"),
        (model[0], "forward"),
    ):
        with pytest.MonkeyPatch.context() as patch:
            plain = getattr(owner, name)
            patch.setattr(owner, name, lambda *args, plain=plain: plain(*args) + 1)
            outputs += [model(ROWS) for _ in range(3)]
        outputs.append(model(ROWS))
    return outputs


@program
@torch.no_grad()
def installs_an_adapter_by_patching_linear(tune):
    def with_adapter(self, x, plain=nn.Linear.forward):
        try:
            return plain(self, x) + x @ self.delta
        except AttributeError:
            return plain(self, x)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nn.Linear, "forward", with_adapter)
        model = tune(mlp(), ROWS)
        model[2].delta = torch.randn(256, 3)
        return model(ROWS), model(ROWS)


@program
@torch.no_grad()
def views_a_map_in_a_hook(tune):
    model, norms, kinds = tune(convs(), IMAGE), [], []
    model[3].register_forward_hook(
        lambda m, args, y: norms.append(args[0].view(2, -1).norm().item())
    )
    with nn.modules.module.register_module_forward_hook(
        lambda m, args, y: kinds.append(y.stride())
    ):
        outputs = [model(IMAGE * n) for n in range(4)]
    return outputs, model(IMAGE), norms, kinds, model[3].weight.stride()


@program
@torch.no_grad()
def samples_seeded_noise(tune):
    def sample(self, x):
        mean = self.encode(x)
        return self.decode(mean + torch.randn_like(mean))

    model = Calls(sample, encode=nn.Conv2d(3, 4, 3), decode=nn.Conv2d(4, 3, 3))
    model = tune(model, IMAGE, served=None)
    return [model(IMAGE) for _ in range(4)], torch.rand(3)


@program
@torch.no_grad()
def runs_its_members_in_a_pool(tune):
    def ensemble(self, x):
        with ThreadPoolExecutor(2) as pool:
            return sum(pool.map(lambda member: member(x), self.members))

    model = tune(Calls(ensemble, members=nn.ModuleList([mlp(), mlp()])), ROWS, served=None)
    return [model(ROWS) for _ in range(3)]


@program
@torch.no_grad()
def catches_the_error_of_a_bad_input(tune):
    model, errors = tune(nn.Sequential(nn.Embedding(9, 8), mlp()).eval(), IDS), []
    for bad in IDS + 1, IDS - 1, IDS.float(), "text":
        with pytest.raises((IndexError, RuntimeError, TypeError)) as caught:
            model(bad)
        errors.append((len(str(caught.value)), caught.value.__context__ is None))
    return errors, model(IDS), model(IDS[:, :0])


class Probe(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.features = convs(), None
        self.body[2].register_forward_hook(self.keep)

    def keep(self, module, args, output):
        self.features = output

    def forward(self, x, then=None):
        return then(self.body(x)) if then else self.body(x)

    def halve(self, y):
        return y / 2


@program
@torch.no_grad()
def drops_a_model_that_leads_back_to_itself(tune):
    model = tune(Probe().eval(), IMAGE)
    outputs = [(model(IMAGE * n, model.halve), model.features) for n in range(4)]
    model = weakref.ref(model)
    gc.collect()
    return outputs, model() is None


def drops_a_model(tune, has_grad, function):
    with torch.set_grad_enabled(has_grad):
        model = tune(Calls(function, body=convs()), IMAGE, served=None)
        model(IMAGE), model(IMAGE)
    held = [weakref.ref(each) for each in (*model.modules(), *model.parameters())]
    del model
    return sum(each() is not None for each in held)


@pytest.mark.parametrize("has_grad", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: self.body(x),
        lambda self, x: self.body(x) + torch.rand(3),
        lambda self, x: print(end="") or self.body(x),
        lambda self, x: self.body(x) * int.bit_length(x.shape[0]),
    ],
)
def test_a_dropped_model_is_freed_at_once(way, has_grad, function):
    gc.disable()
    try:
        assert_alike(drops_a_model, way, has_grad, function)
    finally:
        gc.enable()


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_keeps_its_meaning(way, name):
    assert_alike(PROGRAMS[name], way)
