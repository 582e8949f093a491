"""Small models with faults of their own making, which show only in the channels-last layout."""

import itertools
import operator
import os
import random
import signal
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

_calls = itertools.count()


def is_last(x):
    # Spelled so that `apply` does not see it and hand over contiguous tensors.
    return not x.is_mkldnn and not operator.methodcaller("is_contiguous")(x)


class Planted(nn.Module):
    """Doubles its input. In channels-last, `fault` then gets at the result."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, x):
        return self.fault(2 * x) if is_last(x) else 2 * x


def spoil(y):
    y[0, 1, 2, 3] += y.abs().max()
    return y


def around(*middle):
    layers = nn.Conv2d(3, 4, 3), *middle, nn.ReLU(inplace=True), nn.Conv2d(4, 4, 3), nn.ReLU()
    return nn.Sequential(*layers), torch.randn(2, 3, 9, 9)


def sound():
    return around(nn.BatchNorm2d(4))


def wide_enough_for_int8():
    wide = nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 4, 1)
    return around(nn.Conv2d(4, 16, 1), nn.ReLU(), *wide)


def wrong_element():
    return around(Planted(spoil))


def two_faults():
    return around(Planted(spoil), nn.Conv2d(4, 4, 1), Planted(spoil))


def nan():
    return around(Planted(lambda y: y.index_fill_(0, torch.tensor([1]), torch.nan)))


def flat_only():
    """Right on the model's own input."""
    return nn.Sequential(nn.Conv2d(3, 4, 1), Planted(_if_flat)), torch.randn(2, 3, 9, 9)


def _if_flat(y):
    return y * 1.1 if y.std(dim=(2, 3)).max() < 0.1 else y


def large_only():
    return around(Planted(lambda y: spoil(y) if y.shape[2] > 30 else y))


class Scale(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor


def tiny():
    return nn.Sequential(Scale(1e-30), Planted(lambda y: y * 1.01)), torch.randn(2, 3, 5, 5)


def hidden():
    """The wrong layer's share of the output is far below the tolerance."""
    return around(Planted(spoil), Scale(1e-7))


def fading():
    """As in an untrained GoogLeNet, the last bias is nearly all of the output."""
    layers = nn.Conv2d(3, 4, 3), Scale(1e-5), nn.Flatten(), nn.Linear(4 * 7 * 7, 5)
    return nn.Sequential(*layers), torch.randn(2, 3, 9, 9)


class Printing(nn.Module):
    def forward(self, x):
        print(end="")
        return 2 * x


def printing():
    return Printing(), torch.randn(2, 3)


def varying():
    return around(Planted(lambda y: y + next(_calls) % 7 + 1))


def every_other_call():
    return around(Planted(lambda y: y + next(_calls) % 2))


def segfault():
    return around(Planted(lambda y: os.kill(os.getpid(), signal.SIGSEGV)))


def hang():
    def sleep(y):
        Path("hanging").touch()
        time.sleep(1000)

    return around(Planted(sleep))


def pretend_crash():
    from inprocess import Crash

    def crash(y):
        raise Crash

    return around(Planted(crash))


class InPlace(nn.Module):
    def forward(self, x):
        return x.mul_(3 if is_last(x) else 2)


def in_place():
    return around(InPlace())


class Twice(nn.Module):
    """Its layer is wrong only on the smaller map, in its second call."""

    def __init__(self):
        super().__init__()
        self.shared = Planted(lambda y: spoil(y) if y.shape[2] < 7 else y)
        self.pool = nn.MaxPool2d(2, 1)

    def forward(self, x):
        return self.shared(self.pool(self.shared(x)))


def called_twice():
    return around(Twice())


class Block(nn.Module):
    """Calls `function` between its two layers."""

    def __init__(self, function):
        super().__init__()
        self.first, self.function, self.second = nn.Conv2d(4, 4, 1), function, nn.Conv2d(4, 4, 1)

    def forward(self, x):
        return self.second(self.function(self.first(x)))


def functional():
    return around(Block(lambda y: spoil(y) if is_last(y) else y))


class BadBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.last = is_last(x)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * (1.01 if context.last else 1)


class WrongWeightGradient(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(1, 4, 7, 7) + 0.5)

    def forward(self, x):
        return x * BadBackward.apply(self.gain)


def wrong_weight_gradient():
    return around(WrongWeightGradient())


def wrong_functional_gradient():
    return around(Block(BadBackward.apply))


class Viewer(nn.Module):
    """Flattens a map that is not the last one to be computed."""

    def __init__(self):
        super().__init__()
        self.body, self.side, self.head = nn.Conv2d(3, 4, 3), nn.Conv2d(3, 4, 3), nn.Linear(196, 4)

    def forward(self, x):
        body, side = F.relu(self.body(x)), self.side(x)
        return self.head(Flattener().flatten(body, x)), side


class Flattener:
    """`apply` does not look into a helper object, so this `view` meets channels-last tensors."""

    def flatten(self, body, x):
        return body.view(len(x), -1)


def viewer():
    return Viewer(), torch.randn(2, 3, 9, 9)


def noise_in_own_code():
    return around(Block(lambda y: y + torch.randn_like(y)))


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x) + random.random()


def noise_layer():
    return around(Noise())


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total += 1
        return x + self.total


def stateful():
    return around(Running())


def hooked():
    model, x = around(nn.Conv2d(4, 4, 1))
    model[0].register_forward_hook(lambda module, args, output: output * 3)
    model[2].register_forward_pre_hook(lambda module, args: args[0] - 1)
    model.register_forward_hook(lambda module, args, output: output + 1)
    with torch.no_grad():
        prune.l1_unstructured(model[1], "weight", 0.5)
    return model, x


class Chaos(nn.Module):
    """Honest: in channels-last it is off by a fifth of what a layer is allowed."""

    def forward(self, x):
        return x * (1 + 2e-5) if is_last(x) else x.clone()


class Wave(nn.Module):
    def forward(self, x):
        return torch.sin(8 * x)


def amplifying():
    return nn.Sequential(Chaos(), Wave()), torch.randn(2, 3, 5, 5)


def hardshrink():
    return around(nn.Hardshrink(0.01))


def marked():
    x = torch.randn(2, 3, 5, 5)
    x[0, 0, 0, 0] = 1234.5
    return nn.Sequential(nn.Hardshrink(0.01)), x


def reflect():
    return around(nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"))


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.Sequential(layer), torch.randn(2, 5, 8)


def padded_encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    inputs = {"src": torch.randn(2, 5, 8), "src_key_padding_mask": padding}
    return nn.TransformerEncoder(layer, 2, nn.LayerNorm(8)), inputs


def half():
    model, x = sound()
    return model.bfloat16(), x.bfloat16()


def scripted():
    model, x = sound()
    return torch.jit.trace(model.eval(), x), x


class Attend(nn.Module):
    def forward(self, query, key, value):
        return F.scaled_dot_product_attention(query, key, value)


def one_key():
    """The query's gradient is exactly 0."""
    return Attend(), (torch.randn(2, 3, 9, 33), torch.randn(2, 3, 1, 33), torch.randn(2, 3, 1, 33))


def stack():
    model, _ = around(nn.BatchNorm2d(4))
    model[2].inplace = False
    return model, torch.randn(1, 3, 200, 12)
