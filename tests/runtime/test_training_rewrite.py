"""A model that is tuned for training learns what the original learns, and stays ordinary."""

import copy
import io
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchmedic
from torchmedic.core.errors import Unavailable
from torchmedic.records.run import Variant
from torchmedic.runtime.denormals import _is_flushing, require_flush
from torchmedic.runtime.training import tune_for_training

CHANNELS_LAST = Variant({"layout": "channels_last"})
FLUSH = Variant({"denormals": "flush"})


class Watch(nn.Module):
    """Notes the layout that reaches it, in a way that the rewrite takes for harmless."""

    def __init__(self):
        super().__init__()
        self.layouts = []

    def forward(self, x):
        self.layouts.append(x.stride(1) == 1)
        return x


class Classifier(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        self.checkpointed = checkpointed
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.body = nn.Sequential(
            nn.Conv2d(8, 8, 3, padding=1, bias=False),
            nn.BatchNorm2d(8),
            nn.Tanh(),
            Watch(),
            nn.Dropout(0.3, inplace=False),
            nn.Conv2d(8, 4, 1),
        )
        self.head = nn.Linear(4 * 6 * 6, 3)

    def forward(self, x):
        x = self.stem(x)
        x = checkpoint(self.body, x, use_reentrant=False) if self.checkpointed else self.body(x)
        return self.head(x.view(len(x), -1))


def watch_of(model):
    return model.body[3].layouts


def train(model, optimizer, steps=3):
    torch.manual_seed(1)
    losses = []
    for _ in range(steps):
        images, labels = torch.randn(5, 3, 6, 6), torch.randint(3, (5,))
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Classifier()


@pytest.fixture
def flushing():
    try:
        require_flush()
    except Unavailable as error:
        pytest.skip(error.message)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_it_learns_what_the_original_learns_through_dropout_and_view(checkpointed):
    original = Classifier(checkpointed)
    tuned = copy.deepcopy(original)
    optimizer = sgd(tuned)  # Made before the rewrite, as under `torchmedic run`.
    assert not tune_for_training(tuned, CHANNELS_LAST).skipped
    assert train(tuned, optimizer) == pytest.approx(train(original, sgd(original)), rel=1e-4)
    torch.testing.assert_close(tuned.state_dict(), original.state_dict(), rtol=1e-3, atol=1e-5)
    assert all(watch_of(tuned))
    assert not any(watch_of(original))


def test_parameters_gradients_and_optimizer_state_keep_their_layout(model):
    before = [(id(weight), weight.data_ptr(), weight.stride()) for weight in model.parameters()]
    tune_for_training(model, CHANNELS_LAST)
    optimizer = sgd(model)
    train(model, optimizer)
    weights = list(model.parameters())
    assert [(id(weight), weight.data_ptr(), weight.stride()) for weight in weights] == before
    direct = torch.autograd.grad(model(torch.randn(2, 3, 6, 6)).sum(), weights)
    for weight, gradient in zip(weights, direct, strict=True):
        momentum = optimizer.state[weight]["momentum_buffer"]
        assert weight.stride() == weight.grad.stride() == gradient.stride() == momentum.stride()


def test_a_second_derivative_is_the_originals(model):
    def penalty_gradient(net):
        torch.manual_seed(2)
        images = torch.randn(2, 3, 6, 6, requires_grad=True)
        [slope] = torch.autograd.grad(net(images).sum(), images, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), net.stem.weight)

    expected = penalty_gradient(model)
    tune_for_training(model, CHANNELS_LAST)
    torch.testing.assert_close(penalty_gradient(model), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_model_that_is_scripted_or_traced_after_training_is_the_plain_one():
    net, images = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU()), torch.randn(2, 3, 4, 4)
    tune_for_training(net, CHANNELS_LAST)
    for exported in torch.jit.script(net), torch.jit.trace(net, images):
        torch.testing.assert_close(exported(images), net(images))
        assert "aten::to(" not in str(exported.inlined_graph)


def test_a_parametrized_model_is_copied_without_the_rewrite():
    net = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 4, 1)), Watch())
    tune_for_training(net, CHANNELS_LAST)
    twin, images = copy.deepcopy(net), torch.randn(2, 3, 4, 4)
    torch.testing.assert_close(twin(images), net(images))
    assert (twin[1].layouts, net[1].layouts) == ([False], [True])
    twin(images).sum().backward()
    assert [weight.grad is None for weight in (twin[0].bias, net[0].bias)] == [False, True]


def test_a_model_that_is_saved_whole_needs_nothing_of_torchmedic(model):
    attributes = [set(vars(module)) for module in model.modules()]
    tune_for_training(model, CHANNELS_LAST)
    file = io.BytesIO()
    torch.save(model, file)
    assert b"torchmedic" not in file.getvalue()
    file.seek(0)
    images = torch.randn(2, 3, 6, 6)
    for twin in torch.load(file, weights_only=False), copy.deepcopy(model):
        assert [set(vars(module)) for module in twin.modules()] == attributes
        torch.testing.assert_close(twin.eval()(images), model.eval()(images))
        with torch.no_grad():
            twin.head.weight.zero_()
        assert not torch.equal(twin(images), model(images))


def test_the_users_code_gets_contiguous_tensors_from_hooks_and_inner_modules(model):
    tune_for_training(model, CHANNELS_LAST)
    seen = []
    model.body[1].register_forward_hook(lambda module, args, output: seen.append(output))
    model(torch.randn(2, 3, 6, 6))
    assert seen[0].is_contiguous()
    assert model.stem(torch.randn(2, 3, 6, 6)).is_contiguous()
    assert model.stem(torch.randn(3, 6, 6)).shape == (8, 6, 6)


@pytest.mark.parametrize(
    ("conv", "width"),
    [
        (nn.Conv2d(4, 8, 1, stride=2), 8),
        (nn.Conv2d(4, 8, 3, padding=5), 8),
        (nn.Conv2d(4, 4, 3, stride=2, groups=4), 3),
    ],
)
def test_convs_with_a_known_fault_stay_contiguous(conv, width):
    net = nn.Sequential(nn.Conv2d(3, 4, 1), Watch(), conv, Watch())
    tune_for_training(net, CHANNELS_LAST)
    net(torch.randn(2, 3, 8, width))
    assert (net[1].layouts, net[3].layouts) == ([True], [False])


@pytest.mark.usefixtures("flushing")
@pytest.mark.parametrize("fails", [False, True])
def test_subnormals_are_flushed_in_both_passes_and_nowhere_else(model, fails):
    modes = []

    def in_backward(gradient):
        modes.append(_is_flushing())
        if fails:
            raise ArithmeticError

    tune_for_training(model, FLUSH)
    model.stem.register_forward_hook(lambda *args: modes.append(_is_flushing()))
    model.stem.weight.register_hook(in_backward)
    for _ in range(2):
        loss = model(torch.randn(2, 3, 6, 6)).sum()
        modes.append(_is_flushing())
        try:
            loss.backward()
        except ArithmeticError:
            assert fails
        modes.append(_is_flushing())
    assert modes == [True, False, True, False] * 2


def test_apply_gives_a_model_that_the_originals_optimizer_trains(model):
    text = 'format = 2\n[knobs]\nlayout = "channels_last"\n[verified]\ntrain = true\n'
    Path("train.toml").write_text(text)
    expected = copy.deepcopy(model)
    tuned = torchmedic.apply(model, "train.toml")
    assert train(tuned, sgd(model)) == pytest.approx(train(expected, sgd(expected)), rel=1e-4)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-3, atol=1e-5)
    assert all(watch_of(tuned))
    assert "forward" not in vars(model)


def test_an_inference_knob_in_a_training_recipe_is_named_and_not_applied(model):
    Path("train.toml").write_text('format = 2\n[knobs]\nfuse = "on"\n[verified]\ntrain = true\n')
    with pytest.warns(UserWarning, match="fuse=on has no effect: it is for inference"):
        torchmedic.apply(model, "train.toml", inplace=True)
    assert "forward" not in vars(model)


def test_a_conv_with_more_weights_than_inputs_stays_contiguous():
    net = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), Watch())
    tune_for_training(net, CHANNELS_LAST)
    for side in (4, 16):
        net(torch.randn(2, 16, side, side))
    assert net[1].layouts == [False, True]


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.relu, self.watch = nn.Conv2d(3, 4, 1), nn.ReLU(inplace=True), Watch()

    def forward(self, x):
        x = self.watch(self.relu(self.conv(x)))
        return torch.flatten(x, 1)


class WritesWithinOneCall(Pooled):
    def forward(self, x):
        x = self.watch(self.conv(x))
        self.relu(x.flatten(1))
        return x


class WritesThroughAnotherName(Pooled):
    def forward(self, x):
        x, activate = self.watch(self.conv(x)), self.relu
        activate(x.flatten(1))
        return x


class WritesInALoop(Pooled):
    def forward(self, x):
        x = flat = self.watch(self.conv(x)) - 1
        for _ in range(2):
            flat = self.relu(flat - 1) if flat is x else self.relu(flat)
            flat = x.flatten(1)
        return x


@pytest.mark.parametrize(
    "kind", [Pooled, WritesWithinOneCall, WritesThroughAnotherName, WritesInALoop]
)
def test_only_a_write_after_a_reshape_keeps_the_layout_from_a_module(kind):
    net, images = kind(), torch.randn(2, 3, 4, 4)
    expected = net(images)
    tune_for_training(net, CHANNELS_LAST)
    torch.testing.assert_close(net(images), expected)
    assert net.watch.layouts == [False, kind is Pooled]


def test_a_gradient_comes_back_in_the_layout_that_its_tensor_had():
    net, gradients = nn.Sequential(nn.Conv2d(3, 4, 1)), []
    tune_for_training(net, CHANNELS_LAST)
    images = 2 * torch.randn(2, 3, 4, 4, requires_grad=True)
    images.register_hook(gradients.append)
    net(images).sum().backward()
    assert gradients[0].is_contiguous()
