"""Folding parametrizations keeps the answer, opens the layer, and leaves the original alone."""

import copy

import pytest
import torch
import torch.nn.functional as F
from nets import FAST, assert_same, skipped, tuned
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from torchmedic.kernels.onednn.operators import supports
from torchmedic.records.run import Variant
from torchmedic.runtime.tuning import plan_of, restore, tune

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
    fast = tuned(model, FOLD)
    assert type(fast[0]) is nn.Conv1d and not fast[0]._forward_pre_hooks
    assert {name for name, _ in fast[0].named_parameters()} == {"weight", "bias"}
    assert_same(model, fast, x)
    assert_same(model, copy.deepcopy(fast), x)
    torch.testing.assert_close(dict(model.state_dict()), saved, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="save the original"):
        fast.state_dict()


@pytest.mark.skipif(not supports(torch.float32), reason="no oneDNN")
@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
def test_folding_opens_the_layer_to_the_kernels(wrap):
    model = build(wrap)
    assert "recomputed" in skipped(model, {"prepack": "on"})
    fast = tuned(model, FOLD | FAST)
    assert_same(model, fast, torch.randn(2, 4, 9))
    assert [layer.name for layer in plan_of(fast).packed_layers()] == ["0"]


@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
def test_folding_in_place_can_be_taken_back(wrap):
    model, x = build(wrap), torch.randn(2, 4, 9)
    kind, keys, expected = type(model[0]), set(model.state_dict()), model(x)
    tune(model, Variant(FOLD), inplace=True)
    torch.testing.assert_close(model(x), expected)
    restore(model)
    assert (type(model[0]), set(model.state_dict())) == (kind, keys)
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("wrap", [parametrizations.weight_norm, nn.utils.weight_norm])
def test_a_recurrent_layer_uses_its_folded_weight(wrap):
    model = nn.Sequential(wrap(nn.GRU(4, 6), "weight_hh_l0")).eval()
    for weight in model.parameters():
        weight.data.normal_()
    x = torch.randn(5, 2, 4)
    expected = model(x)
    assert not plan_of(tune(model, Variant(FOLD), inplace=True)).skipped
    torch.testing.assert_close(model(x), expected)


class Noisy(nn.Module):
    def forward(self, weight):
        return F.dropout(weight, 0.5, training=True)


class Counting(nn.Module):
    calls = 0

    def forward(self, weight):
        self.calls += 1
        return weight * (1 + self.calls // 100)


@pytest.mark.parametrize(
    ("step", "reason"), [(Noisy, "differs from call to call"), (Counting, "cannot be traced")]
)
def test_a_parametrization_that_may_change_is_left_to_run(step, reason):
    assert reason in skipped(build(register(step)), FOLD)


def test_a_value_that_a_folded_parametrization_read_cannot_change_unnoticed(monkeypatch):
    fast = tuned(build(WRAPS["own"]), FOLD)
    monkeypatch.setitem(SETTINGS, "strength", 0.0)
    with pytest.raises(RuntimeError, match="parametrization of 0 was folded"):
        fast(torch.randn(2, 4, 9))


def test_a_model_without_parametrizations_says_so():
    assert "no parametrized layer" in skipped(nn.Linear(2, 2), FOLD)
