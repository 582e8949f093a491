"""The hints that a first look at a model gives its rewrites."""

import sys

import pytest
import torch
from nets import FAST, assert_same, randomised, tuned
from torch import nn

from torchmedic.worker.load import inspection
from torchmedic.worker.state import State
from torchmedic.workloads.workload import Workload


class Meddling(nn.Module):
    """Reads one layer's weight, calls the insides of a part, and returns a permuted map."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 32, 3, 2)
        self.part = nn.Sequential(nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32))
        self.whole = nn.Sequential(nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32))

    def forward(self, x, unused=None):
        x = self.stem(x.to(self.stem.weight.dtype))
        for layer in self.part:
            x = layer(x)
        return self.whole(x).permute(0, 2, 3, 1)


def build():
    return randomised(Meddling()), torch.randn(1, 3, 21, 21)


@pytest.fixture
def surveyed(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    state = State(None)
    return state, inspection.describe(state, Workload(f"{__name__}:build"), {}).layers


def test_hints_keep_a_meddling_model_right(surveyed):
    state, layers = surveyed
    assert layers == {"": {"output_order": [[0, 3, 1, 2]]}}
    x = torch.randn(1, 3, 21, 21)
    assert_same(state.original, tuned(state.original, FAST, layers), x)
