"""Small models for the tests of the runtime, and ways to look into it."""

from pathlib import Path

import torch
from torch import nn

import torchmedic
from torchmedic.calls.trees import tensors
from torchmedic.catalog.recipe import Recipe, save_recipe
from torchmedic.records.run import Variant
from torchmedic.runtime.model import runtime_of
from torchmedic.runtime.tuning import Tuning, tune

FAST = {"layout": "channels_last", "prepack": "on", "fuse": "on"}


def randomised(model):
    """With default statistics, a fold that dropped the mean or the bias would look right."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.track_running_stats:
            module.running_mean.normal_(0, 0.5)
            module.running_var.uniform_(0.5, 2)
            if module.affine:
                nn.init.uniform_(module.weight, 0.5, 1.5)
                nn.init.normal_(module.bias, 0, 0.5)
    return model.eval()


def tuned(model, knobs, hints=None, inputs=()):
    """Every knob must find something to act on."""
    fast = tune(model, Tuning(Variant(knobs, hints or {}), inputs))
    assert not runtime_of(fast).skipped, runtime_of(fast).skipped
    return fast


def apply(model, knobs, hints=None, inplace=False, **verified):
    """Through a recipe file in the current folder."""
    save_recipe(Recipe(Variant(knobs, hints or {}), verified), Path("recipe.toml"))
    return torchmedic.apply(model, "recipe.toml", inplace=inplace)


def skipped(model, knobs, inputs=()):
    """Why the one idle knob has no effect."""
    [reason] = runtime_of(tune(model, Tuning(Variant(knobs), inputs))).skipped.values()
    return reason


def assert_same(model, fast, *inputs):
    """Twice, since a first call only makes the graph."""
    for _ in range(2):
        with torch.no_grad():
            expected, got = (tensors(m(*(x.clone() for x in inputs))) for m in (model, fast))
        assert len(got) == len(expected) > 0
        for ours, theirs in zip(got, expected, strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            assert ours.is_contiguous() == theirs.is_contiguous()
            assert (ours - theirs).abs().max() <= 2e-5 * theirs.abs().max()


def assert_served(model, fast, *inputs):
    """One graph gives the same as `model`."""
    before = torchmedic.stats(fast).whole
    assert_same(model, fast, *inputs)
    assert torchmedic.stats(fast).whole == before + 2, refusals(fast)


def versions(model):
    return [version for graphs in runtime_of(model).all_graphs() for version in graphs.versions]


def refusals(model):
    """Why modules have no graph, by their names."""
    kinds = [(g.name, kind) for g in runtime_of(model).all_graphs() for kind in g.kinds.values()]
    return {name: kind.refusal for name, kind in kinds if kind.refusal}


def layers(model):
    return {layer.name: layer for version in versions(model) for layer in version.lowered.layers}


def left_to_torch(model):
    """The names of the operators that the model's graphs call in torch."""
    stages = [stage for version in versions(model) for stage in version.lowered.program.stages]
    return {node.name for stage in stages for _, node in stage.actions if node.op == "torch"}


class Calls(nn.Module):
    """Runs `function(self, ...)` over the given parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.linear = function, nn.Linear(4, 4)
        for name, part in parts.items():
            setattr(self, name, part)
        self.eval()

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Block(nn.Module):
    def __init__(self, channels=8, stride=1):
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels, 3, stride, 1)
        self.bn1 = nn.BatchNorm2d(channels)
        self.conv2 = nn.Conv2d(channels, channels, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(channels)
        self.relu = nn.ReLU(inplace=True)
        self.shortcut = nn.Conv2d(channels, channels, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += self.shortcut(x)
        return self.relu(out)


def residual_net(channels=8):
    torch.manual_seed(0)
    stem = (
        nn.Conv2d(3, channels, 5, 2, 2),
        nn.BatchNorm2d(channels),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
    )
    return randomised(nn.Sequential(*stem, Block(channels), Block(channels, 2), Block(channels)))
