"""Folding parametrizations keeps the answer, opens the layer, and leaves the original alone."""

import copy

import pytest
import torch
import torch.nn.functional as F
from nets import FAST, assert_same, assert_served, layers, left_to_torch, refusals, skipped, tuned
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
FOLD = {"parametrizations": "fold"}
SETTINGS = {"strength": 1.0}


class LowRank(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.randn(6, 2)), nn.Parameter(torch.randn(2, 12))

    def forward(self, weight):
        return weight + SETTINGS["strength"] * (self.a @ self.b).view(weight.shape)


def register(step):
    return lambda layer: parametrize.register_parametrization(layer, "weight", step(), unsafe=True)


WRAPS = {
    "weight norm": parametrizations.weight_norm,
    "old weight norm": nn.utils.weight_norm,
    "spectral norm": parametrizations.spectral_norm,
    "old spectral norm": nn.utils.spectral_norm,
    "pruning": lambda layer: prune.l1_unstructured(prune.identity(layer, "bias"), "weight", 0.5),
    "own": register(LowRank),
    "stacked": lambda layer: register(LowRank)(parametrizations.weight_norm(layer)),
}


def build(wrap):
    model = nn.Sequential(wrap(nn.Conv1d(4, 6, 3)), nn.ReLU()).eval()
    for weight in model.parameters():  # As after loading a checkpoint, when `weight` is stale.
        weight.data.normal_()
    return model


@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
def test_a_folded_layer_is_plain_and_gives_the_same_answer(wrap):
    model, x = build(wrap), torch.randn(2, 4, 9)
    saved = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    fast = tuned(model, FOLD | FAST)
    assert_served(model, fast, x)
    assert list(layers(fast)) == ["0"] and left_to_torch(fast) <= {"onednn", "torch"}
    assert_served(model, copy.deepcopy(fast), x)
    for each in model, fast:
        torch.testing.assert_close(dict(each.state_dict()), saved, rtol=0, atol=0)


@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
def test_a_folded_layer_follows_its_parameters(wrap):
    model, x = build(wrap), torch.randn(2, 4, 9)
    fast, twin = tuned(model, FOLD), build(wrap)
    assert_served(model, fast, x)
    fast.load_state_dict(twin.state_dict())
    assert_served(twin, fast, x)
    torch.testing.assert_close(fast[0].weight, twin[0].weight)


@pytest.mark.parametrize("wrap", [parametrizations.weight_norm, nn.utils.weight_norm])
def test_a_recurrent_layer_uses_its_folded_weight(wrap):
    model = nn.Sequential(wrap(nn.GRU(4, 6), "weight_hh_l0")).eval()
    for weight in model.parameters():
        weight.data.normal_()
    assert_same(model, tuned(model, FOLD), torch.randn(5, 2, 4))


class Noisy(nn.Module):
    def forward(self, weight):
        return F.dropout(weight, 0.5, training=True)


class Counting(nn.Module):
    calls = 0

    def forward(self, weight):
        self.calls += 1
        return weight * (1 + self.calls // 100)


@pytest.mark.parametrize(
    ("step", "reason"), [(Noisy, "random numbers"), (Counting, "changes calls")]
)
def test_a_parametrization_that_may_change_is_left_to_run(step, reason):
    fast = tuned(build(register(step)), FOLD)
    fast(torch.randn(2, 4, 9))
    assert reason in refusals(fast)[""]


def test_a_value_that_a_folded_parametrization_read_cannot_change_unnoticed(monkeypatch):
    model, x = build(WRAPS["own"]), torch.randn(2, 4, 9)
    fast = tuned(model, FOLD)
    assert_served(model, fast, x)
    monkeypatch.setitem(SETTINGS, "strength", 0.0)
    assert_served(model, fast, x)


def test_a_model_without_parametrizations_says_so():
    assert "no parametrized layer" in skipped(nn.Linear(2, 2), FOLD)
