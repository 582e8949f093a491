"""Models made of awkward parts give the same as an untuned twin, through calls and changes.

TORCHMEDIC_TWIN_SEEDS sets the number of models.
"""

import os
import random
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from nets import FAST, Block, randomised
from torch import nn

import torchmedic
from torchmedic.calls.trees import tensors
from torchmedic.records.run import Variant
from torchmedic.runtime.tuning import Tuning, tune

SEEDS = int(os.environ.get("TORCHMEDIC_TWIN_SEEDS", 40))
WIDTH = 4
GAIN = 1.0
RECIPES = [
    *[None] * 5,  # optimize()
    FAST,
    FAST | {"tile": 4},
    FAST | {"kernels": "native"},
    {"fuse": "on"},
    {"prepack": "on"},
    {"layout": "channels_last"},
    {"layout": "blocked"},
    {"layout": "blocked", "fuse": "on", "prepack": "on"},
]


def counts_calls(self, x):
    self.calls += 1
    return self.unit(x) * (1 + self.calls % 3)


def remembers_in_a_dict(self, x):
    y = self.unit(x) + self.memory.get("last", 0)
    self.memory["last"] = y.mean().tanh()
    return y


def appends_to_a_list(self, x):
    self.history.append(x.mean())
    return self.unit(x) / len(self.history)


def updates_a_buffer(self, x):
    self.average.mul_(0.5).add_(x.mean().tanh())
    return self.unit(x) + self.average


def fills_a_fresh_tensor(self, x):
    shift = torch.zeros(1, WIDTH, 1, 1)
    shift[:, :2] += self.unit(x).mean((0, 2, 3), keepdim=True)[:, :2]
    return x + shift


def clamps_in_place(self, x):
    y = self.conv(x)
    y.clamp_(-0.5, 0.5)
    return self.unit(y)


def activates_an_alias(self, x):
    y = self.conv(x)
    z = F.relu(y, inplace=True)
    y *= 2
    return self.unit(z) + y


def adds_into_its_input(self, x):
    x += self.norm(self.conv(x))
    return x.relu_()


def adds_into_a_viewed_tensor(self, x):
    skip = self.conv(x)
    corner = skip[:, :1]
    skip += self.unit(x)
    return skip * corner.tanh()


def changes_its_own_weight(self, x):
    with torch.no_grad():
        self.norm.running_mean.add_(0.1)
    return self.norm(self.conv(x)).relu()


def shifts_its_statistics(self, x):
    self.norm.running_mean.add_(0.1)
    return self.norm(self.conv(x)).relu()


def catches_an_error(self, x):
    try:
        return self.unit(x) + torch.ones(6, 1)
    except RuntimeError:
        return self.unit(x)


def unpacks_its_shape(self, x):
    batch, _, rows, _ = x.shape
    more = rows
    more += 2
    return self.unit(x) * rows / more + batch


def writes_to_views(self, x):
    y = self.unit(x)
    y[:, :2].mul_(2)
    rows = y.transpose(1, 2)
    rows[:, 0] = rows[:, -1].tanh()
    y.flatten(1)[:, ::3] -= 1
    return y


def keeps_its_last_two_maps(self, x):
    self.before, self.last = self.last, self.conv(x)
    return self.last + self.before.mean()


def keeps_its_map(self, x):
    self.last = self.conv(x)
    return self.unit(self.last)


def loops_until_small(self, x):
    y = self.unit(x)
    while y.abs().mean() > 0.3:
        y = y / 2
    return y


def caches_by_size(self, x):
    if (rows := x.shape[2]) not in self.memory:
        self.memory[rows] = torch.linspace(0, self.scale, rows)[:, None]
    return self.unit(x) + self.memory[rows]


FORWARDS = [
    writes_to_views,
    keeps_its_last_two_maps,
    keeps_its_map,
    loops_until_small,
    caches_by_size,
    lambda self, x: self.unit(x) if x.mean() > 0 else self.conv(x),
    lambda self, x: self.unit(x) * getattr(self, f"gain{len(x)}", 1),
    lambda self, x: torch.cat([self.unit(part) for part in x.split(4, 2)], 2),
    lambda self, x: self.conv(x) / x.abs().max().add(1).item(),
    counts_calls,
    remembers_in_a_dict,
    appends_to_a_list,
    updates_a_buffer,
    fills_a_fresh_tensor,
    clamps_in_place,
    activates_an_alias,
    adds_into_its_input,
    adds_into_a_viewed_tensor,
    changes_its_own_weight,
    shifts_its_statistics,
    catches_an_error,
    unpacks_its_shape,
    lambda self, x: self.unit(x) * GAIN,
    lambda self, x: self.unit(x) * self.scale,
    lambda self, x: self.unit(x) * self.factors[-1],
    lambda self, x: self.unit(x) * self.doubled_scale,
    lambda self, x: self.unit(x) * getattr(self, "optional", 1),
    lambda self, x: self.unit(x) if self.config.enabled else self.conv(x),
    lambda self, x: self.unit(x) if self.training else self.norm(self.conv(x)) + x,
    lambda self, x: self.unit(x) if x.shape[2] > x.shape[3] else self.conv(x),
    lambda self, x: self.unit(x) if x.shape[0] == 1 else x,
    lambda self, x: self.unit(x) + (0 if self.extra is None else self.extra),
    lambda self, x: self.norm(self.conv(self.norm(self.conv(x)))) + self.conv(x),
    lambda self, x: self.block(F.conv2d(x, self.block.conv1.weight, padding=1)),
    lambda self, x: self.unit(x) + 0.1 * torch.randn(WIDTH, 1, 1),
    lambda self, x: self.unit(x) + self.conv(x.mean((2, 3), keepdim=True)),
    lambda self, x: sum(layer(x) for layer in (self.conv, self.unit)),
    lambda self, x: self.unit[2](self.unit[1](self.unit[0](x))),
    lambda self, x: self.block(x),
    lambda self, x: self.captured(x),
    lambda self, x: self.block(x) + self.seen.get("block", x).mean(),
]


class Part(nn.Module):
    def __init__(self, rng):
        super().__init__()
        activation = rng.choice([nn.ReLU(True), nn.ReLU6(), nn.LeakyReLU(0.1), nn.SiLU()])
        conv = nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=rng.choice([1, WIDTH]))
        self.unit = nn.Sequential(conv, nn.BatchNorm2d(WIDTH), activation, nn.Dropout2d(0.2))
        self.conv, self.norm = nn.Conv2d(WIDTH, WIDTH, 1), nn.BatchNorm2d(WIDTH)
        self.block, self.function = Block(WIDTH), rng.choice(FORWARDS)
        self.calls, self.scale, self.factors, self.extra = 0, 1.0, [1.0], None
        self.before = self.last = torch.zeros(())
        self.memory, self.history, self.seen = {}, [], {}
        self.config = types.SimpleNamespace(enabled=True)
        self.register_buffer("average", torch.zeros(()))
        self.captured = lambda x: self.unit(x) * self.scale
        if rng.random() < 0.2:
            self.block.bn1.register_forward_hook(lambda m, a, y: self.seen.update(block=y.clone()))

    @property
    def doubled_scale(self):
        return 2 * self.scale

    def forward(self, x):
        return self.function(self, x)


class Model(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.parts = nn.Sequential(*(Part(rng) for _ in range(rng.randint(1, 3))))
        self.head = nn.Sequential(nn.Linear(WIDTH, 8), nn.BatchNorm1d(8), nn.ReLU())

    def encode(self, x):
        return self.parts(x)

    def forward(self, x, mask=None, scale=1):
        x = self.encode(x)
        if mask is not None:
            x = x * mask
        return {"maps": x, "scores": self.head(x.mean((2, 3))) * scale}


def build(seed):
    torch.manual_seed(seed)
    return randomised(Model(random.Random(seed)))


def add_to_bias(layer, value):
    with torch.no_grad():
        layer.bias.add_(value)


def scale_weight(layer, value):
    with torch.no_grad():
        layer.weight.mul_(value)


def remove_hooks(part):
    for module in part.modules():
        module._forward_hooks.clear()


# Each takes a part and a number.
CHANGES = [
    lambda part, value: setattr(part, "scale", value),
    lambda part, value: setattr(part, "optional", value),
    lambda part, value: setattr(part, "extra", torch.tensor(value)),
    lambda part, value: setattr(part, "training", not part.training),
    lambda part, value: setattr(part, "function", FORWARDS[int(value * 1000) % len(FORWARDS)]),
    lambda part, value: setattr(part.config, "enabled", not part.config.enabled),
    lambda part, value: part.factors.append(value),
    lambda part, value: setattr(part.unit[1], "eps", value),
    lambda part, value: setattr(part.unit[0], "padding_mode", "circular"),
    lambda part, value: setattr(part.unit[2], "negative_slope", value),
    lambda part, value: setattr(part.conv, "bias", nn.Parameter(torch.full([WIDTH], value))),
    lambda part, value: setattr(part.block, "relu", nn.Tanh()),
    lambda part, value: setattr(part.unit[2], "forward", lambda x: x * value),
    lambda part, value: part.unit.append(nn.Hardtanh(-value, value)),
    lambda part, value: part.unit[1].train(not part.unit[1].training),
    lambda part, value: part.unit[3].train(not part.unit[3].training),
    lambda part, value: part.unit[1].running_var.mul_(value),
    lambda part, value: add_to_bias(part.block.bn2, value),
    lambda part, value: scale_weight(part.unit[0], value),
    lambda part, value: part.unit[0].register_forward_hook(lambda m, a, y: y * value),
    lambda part, value: part.block.bn2.register_forward_pre_hook(lambda m, a: a[0] + value),
    lambda part, value: remove_hooks(part),
    lambda part, value: setattr(part, "gain2", value),
    lambda part, value: part.conv.weight.data.mul_(value),
    lambda part, value: part.block.conv1.weight.detach().numpy().__imul__(value),
    lambda part, value: setattr(
        part.block.conv2.weight, "data", part.block.conv2.weight.data * value
    ),
    lambda part, value: part.block.requires_grad_(value > 1),
    lambda part, value: part.conv.register_forward_hook(lambda m, a, y: part.history.append(y)),
    lambda part, value: globals().update(GAIN=value),
]
# Each takes a model and an input.
CALLS = [
    lambda model, x: model(x),
    lambda model, x: model(x),
    lambda model, x: model(x, x[:, :1] > 0),
    lambda model, x: model(x=x, mask=None, scale=3),
    lambda model, x: model(x.contiguous(memory_format=torch.channels_last)),
    lambda model, x: model.encode(x),
    lambda model, x: model(x[:, :, ::2]),
    lambda model, x: model.parts[-1](x),
    lambda model, x: model.parts[0].unit[:2](x),
    lambda model, x: model.parts[0].block.conv1(x[0]),
]


MODES = [torch.no_grad, torch.no_grad, torch.inference_mode, torch.enable_grad]


def run(call, mode, model, x, step):
    """All that the program can see of a call, which may raise."""
    torch.manual_seed(step)
    with mode():
        given = x.clone()
        try:
            output = call(model, given)
        except RuntimeError:  # As for an inference tensor that autograd would have to keep.
            return given
    return output, given, [part.last for part in model.parts], torch.rand(1)


@pytest.mark.filterwarnings("ignore:torchmedic.*no effect", "error:torchmedic.*graph of")
@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_tuned_model_keeps_step_with_its_twin(seed):
    rng = random.Random(-seed)
    twin, knobs = build(seed), rng.choice(RECIPES)
    if knobs is None:
        fast = torchmedic.optimize(build(seed))
    else:
        fast = tune(build(seed), Tuning(Variant(knobs)), inplace=rng.random() < 0.5)
    results = {twin: [], fast: []}
    calls, modes = rng.sample(CALLS, 2), rng.sample(MODES, 2)
    with ThreadPoolExecutor(1) as pool:
        for step in range(20):
            if step and rng.random() < 0.25:
                change, value = rng.choice(CHANGES), rng.uniform(0.5, 1.5)
                index = rng.randrange(len(twin.parts))
                for model in results:
                    change(model.parts[index], value)
            call, mode = calls[rng.random() < 0.2], modes[rng.random() < 0.2]
            x = torch.randn(rng.randint(1, 3), WIDTH, rng.choice([3, 6, 24]), 5)
            for model, kept in results.items():
                job = run, call, mode, model, x, step
                kept.append(pool.submit(*job).result() if step % 3 == 2 else run(*job[1:]))

    # Only now, since a later call must not change an earlier output.
    for ours, theirs in zip(tensors(results[fast]), tensors(results[twin]), strict=True):
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=2e-4 * max(1, theirs.abs().max().item())
        )
        assert ours.is_contiguous() == theirs.is_contiguous()
        assert (ours.requires_grad, ours.is_inference()) == (
            theirs.requires_grad,
            theirs.is_inference(),
        )
    assert [(p.calls, len(p.history)) for p in fast.parts] == [
        (p.calls, len(p.history)) for p in twin.parts
    ]
