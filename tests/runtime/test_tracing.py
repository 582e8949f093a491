"""What is fused, what runs as written, and what the guards notice."""

import functools
import inspect
import itertools

import pytest
import torch
import torch.nn.functional as F
from nets import FAST, assert_same, fused, operators_run, randomised, tuned
from torch import nn

from torchmedic.records.run import Variant
from torchmedic.runtime.tuning import plan_of, tune

X = torch.randn(2, 4, 6, 6)
CALLS = 0
COUNTER = itertools.count()


class Net(nn.Module):
    factor = 1.0

    def __init__(self, function):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.head, self.function = nn.Linear(144, 3), function
        self.table, self.activation = {"gain": 2}, functools.partial(F.gelu, approximate="tanh")
        randomised(self)

    def unit(self, x):
        return self.norm(self.conv(x))

    def forward(self, x, *more, **options):
        return self.function(self, x, *more, **options)


def assigns_a_global(self, x):
    global CALLS
    CALLS += 1
    return self.unit(x)


def imports(self, x):
    import math

    return self.unit(x) * math.pi


def opens_a_context(self, x):
    with torch.autocast("cpu", enabled=False):
        return self.unit(x)


def counter():
    calls = 0

    def assigns_a_nonlocal(self, x):
        nonlocal calls
        calls += 1
        return self.unit(x)

    return assigns_a_nonlocal


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (assigns_a_global, "assigns to a global"),
        (counter(), "assigns to a nonlocal"),
        (imports, "import statement"),
        (opens_a_context, "`with` statement"),
        (lambda self, x: self.unit(x) * (x.relu_() is x), "with `is`"),
        (lambda self, x: self.table.update(a=1) or self.unit(x), "calls update"),
        (lambda self, x: setattr(self, "a", 1) or self.unit(x), "calls setattr"),
        (lambda self, x: print(end="") or self.unit(x), "calls print"),
        (lambda self, x: self.unit(x) * min(0, next(COUNTER)) + 1, "iterator"),
        (lambda self, x: self.unit(x) if x.shape[0] > 1 else x, "branches on a tensor"),
        (lambda self, x: self.unit(x) * len(f"{x.shape[0]}"), "into text"),
        (lambda self, x: self.unit(x) + sum(x), "loops over a tensor"),
    ],
)
def test_python_that_a_graph_cannot_repeat_runs_as_written_and_says_why(function, reason):
    model = Net(function)
    fast = tune(model, Variant(FAST))
    assert reason in plan_of(fast).unfused[""]
    assert "test_tracing.py" in plan_of(fast).unfused[""]
    assert reason in plan_of(fast).skipped["fuse"] and not fused(fast)
    assert_same(model, fast, X.clone())


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: self.activation(self.unit(x)) * self.table["gain"] * self.factor,
        lambda self, x: torch.cat([self.unit(x) * n for n in range(1, 3)], 1),
        lambda self, x: self.unit(x) if isinstance(x, torch.Tensor) else None,
        lambda self, x: F.dropout(self.unit(x), 0.5, self.training),
        lambda self, x: F.max_pool2d(self.unit(x), max(x.shape[2] // 3, 1)),
        lambda self, x: self.head(self.unit(x).view(len(x), -1)).relu_(),
    ],
)
def test_ordinary_python_is_fused(function):
    model = Net(function)
    fast = tuned(model, FAST)
    assert "aten::batch_norm" not in operators_run(lambda: assert_same(fast, fast, X))
    assert_same(model, fast, X)


def test_each_pattern_of_optional_arguments_gets_a_fused_graph():
    def forward(self, x, gain=None, *, twice=False):
        y = self.unit(self.unit(x)) if twice else self.unit(x)
        return y if gain is None else y * gain

    model = Net(forward)
    fast = tuned(model, FAST)
    for args, kwargs in [((), {}), ((X,), {}), ((2,), {}), ((), {"gain": X, "twice": True})]:
        call = functools.partial(fast, X, *args, **kwargs)
        torch.testing.assert_close(call(), model(X, *args, **kwargs))
        assert "aten::batch_norm" not in operators_run(call)
    assert len(plan_of(fast).packed[fast.conv]) == 2  # Fused, and in reserve for a call alone.


def test_a_changed_class_attribute_or_method_takes_effect(monkeypatch):
    model = Net(lambda self, x: self.unit(x) * self.factor)
    fast = tuned(model, FAST)
    monkeypatch.setattr(Net, "factor", 3.0)
    assert_same(model, fast, X)
    monkeypatch.setattr(Net, "unit", lambda self, x: self.conv(x).tanh())
    assert_same(model, fast, X)


def test_a_global_hook_sees_every_module_and_fusion_comes_back_after_it():
    fast, seen = tuned(Net(Net.unit), FAST), []
    with nn.modules.module.register_module_forward_hook(lambda m, a, y: seen.append(type(m))):
        fast(X)
    assert seen == [nn.Conv2d, nn.BatchNorm2d, Net]
    assert "aten::batch_norm" not in operators_run(lambda: fast(X))


def test_a_block_whose_attribute_keeps_changing_stops_being_traced():
    model = Net(lambda self, x: self.unit(x) * self.factor)
    fast = tuned(model, FAST)
    for step in range(20):
        model.factor = fast.factor = step + 0.5
        assert_same(model, fast, X)
    assert len(fast.forward.run.versions) == 8


class FrozenNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.randn(4))
        self.register_buffer("variance", torch.rand(4) + 0.5)

    def forward(self, x):
        scale = (self.variance.reshape(1, -1, 1, 1) + 1e-5).rsqrt()
        shift = 0.3 - self.mean.reshape(1, -1, 1, 1) * scale
        return x * scale + shift


def test_a_frozen_norm_is_folded_and_follows_its_statistics():
    model = nn.Sequential(nn.Conv2d(4, 4, 3), FrozenNorm(), nn.ReLU()).eval()
    fast = tuned(model, FAST)
    assert not {"aten::rsqrt", "aten::mul", "aten::relu"} & operators_run(lambda: fast(X))
    assert_same(model, fast, X)
    model[1].mean += 1
    fast[1].mean += 1
    assert_same(model, fast, X)


def writing_through(reshape):
    def forward(self, x):
        y = self.unit(x)
        reshape(y).mul_(2)
        return self.conv(y)

    return forward


def writes_through_reshape_in_python(self, x):
    y = self.unit(x)
    if x.sum() != 0:
        flat = y.reshape(len(x), -1)
        flat *= 2
    return self.conv(y)


def keeps_a_map(self, x):
    self.kept = self.unit(x)
    return self.conv(self.kept)


@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        writing_through(lambda y: y.view(len(y), -1)),
        writing_through(lambda y: y.flatten(1)[:, :9]),
        writing_through(lambda y: y.contiguous()),
        writes_through_reshape_in_python,
        keeps_a_map,
        lambda self, x: self.unit(x).as_strided((9,), (1,)) + 0,
        lambda self, x: self.unit(x).view(len(x), -1) if len(x) > 1 else x,
        lambda self, x: self.unit(x) + x.view(-1).relu_().sum(),
    ],
)
def test_code_that_could_notice_the_layout_gets_contiguous_tensors(function, inner):
    model = net = Net(function)
    if inner:
        model = Net(lambda self, x: (y := self.unit(x), self.inner(y), y * 1)[1:])
        model.inner = net
    fast = tune(model, Variant(FAST))
    assert_same(model, fast, X)
    assert getattr(fast.inner if inner else fast, "kept", X).is_contiguous()


def test_forward_keeps_its_signature():
    model = Net(Net.unit)
    assert inspect.signature(tuned(model, FAST).forward) == inspect.signature(model.forward)
