"""One trace serves other sizes and values only where the Python would have done the same."""

import builtins
import copy
import dataclasses
import functools
import gc
import math
import signal
import threading
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from nets import Calls, refusals
from torch import nn

import torchmedic
from torchmedic.calls.layout import shares_memory
from torchmedic.calls.trees import leaves, tensors
from torchmedic.graph.trace.tracer import Tracer
from torchmedic.runtime.model import runtime_of

pytestmark = pytest.mark.filterwarnings("error:torchmedic")
Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass
class Record:
    rows: object
    items: object = None


def outcome(model, *args, **kwargs):
    """All that a program can see of a call."""
    try:
        output = model(*args, **kwargs)
    except Exception as error:
        return [], (type(error), str(error))
    found = tensors([output, args, *model.parameters()])
    strides = [
        [s for n, s in zip(t.shape, t.stride(), strict=True) if n > 1] for t in found if t.numel()
    ]
    aliases = [(a is b, shares_memory(a, b)) for a in found for b in found]
    others = [(p, type(v), repr(v)) for p, v in leaves(output) if not torch.is_tensor(v)]
    return found, (type(output), strides, aliases, others, [t.requires_grad for t in found])


def assert_alike(function, calls, **parts):
    """Returns the optimised model."""
    twin = Calls(function, **parts)
    model = torchmedic.optimize(copy.deepcopy(twin))
    pairs = [[outcome(each, *call) for each in (model, twin)] for call in calls]
    for (ours, facts), (theirs, expected) in pairs:
        torch.testing.assert_close(ours, theirs, equal_nan=True, rtol=1e-4, atol=1e-4)
        assert facts == expected
    return model


def rows(*counts):
    return [[torch.randn(count, 4)] for count in counts]


@functools.lru_cache
def ramp(size):
    return torch.arange(size)[:, None]


def loops(self, x):
    for _ in range(x.shape[0] // 2):
        x = self.linear(x)
    return x


def catches(self, x):
    try:
        return self.linear(x).view(2, -1, 4)
    except RuntimeError:
        return x


def asserts(self, x):
    assert x.shape[0] < 7, f"{x.shape[0]} rows"
    return self.linear(x)


def writes_through(view):
    def forward(self, x):
        y = self.linear(x)
        view(y).mul_(2)
        return self.linear(y), y

    return forward


def fills(self, x):
    out = torch.zeros(x.shape[0], 6)
    before = out + 1
    out[:, 1:5] = self.linear(x)
    out[0] += out[-1].clone()
    return out, before, out[:, 1:]


ONE_GRAPH = [
    lambda self, x: self.linear(x) * x.shape[0] / (x.size(0) + 0.5),
    lambda self, x: self.linear(x)[: -x.shape[0] // 2] * (-x.shape[0] % 3),
    lambda self, x: self.linear(x) * math.ceil(x.shape[0] / 3) * x.numel() ** 2,
    lambda self, x: self.linear(x).view(-1)[: np.prod(x.shape)],
    lambda self, x: (self.linear(x), x.shape, x.shape[0] / 2, "text", None, [x.size(0)]),
    lambda self, x: Pair(Record(x.shape[0], {"y": (y := self.linear(x))}), y),
    lambda self, x: (x, x.contiguous(), x[1:], x.T, self.linear.weight, self.linear.bias[1:]),
    lambda self, x: ((y := self.linear(x)), y[:, :2], y.T, y.detach(), y + 0, y + 0),
    lambda self, x: (*self.linear(x).chunk(2, 1), torch.ones(2), torch.ones(2)),
    lambda self, x: (self.linear(x).T * 2, self.linear(x)[:1].expand(x.shape[0], 4)),
    lambda self, x: self.linear(x).max(1),
    lambda self, x: self.linear(x)[x[:, 0] > -9] * x.argmax().item(),
    lambda self, x: torch.tensor([x.shape[0], 2.0]) * torch.as_tensor(x.shape),
    writes_through(lambda y: y.view(-1)[1:]),
    writes_through(lambda y: y.contiguous()),
    writes_through(lambda y: y.T.reshape(-1)),
    writes_through(lambda y: y.data),
    writes_through(lambda y: y.unbind(1)[2]),
    writes_through(lambda y: y.float().to("cpu")),
    fills,
]
SEVERAL = [
    loops,
    catches,
    asserts,
    lambda self, x: self.linear(x) if x.shape[0] % 2 else x,
    lambda self, x: self.linear(x) if x.shape == (5, 4) else x,
    lambda self, x: self.linear(x) if x.shape[0] in {3, 5} else x,
    lambda self, x: self.linear(x) if x.sum() > 0 else x,
    lambda self, x: self.linear(x) if isinstance(x.shape[0], int) and x.shape[0] > 5 else x,
    lambda self, x: self.linear(x) if x[:, :2].is_contiguous() else x,
    lambda self, x: self.linear(x) if x.T.is_contiguous() else x,
    lambda self, x: self.linear(x) * len(x) * len(f"{x.shape[0] * 2}") * x.shape.numel(),
    lambda self, x: self.linear(x) * math.sqrt(x.shape[0]) * math.log2(x.size(0) + 1),
    lambda self, x: self.linear(x) * np.sqrt(x.shape[0]) * np.float32(x.shape[0]),
    lambda self, x: self.linear(x) * round(x.shape[0] / 2) * math.trunc(x.shape[0] / 2),
    lambda self, x: self.linear(x) * x.shape[0].bit_length() * (1 << x.shape[0]) * ~x.shape[0],
    lambda self, x: self.linear(x) * (x.shape[0] ** 4 * 10**17 // 10**18),
    lambda self, x: self.linear(x) * (10 // (x.shape[0] - 6)) * (1 / (x.shape[0] - 7)),
    lambda self, x: self.linear(x) * max(x.shape) * sum(x.shape) * [1, 2, 3][x.shape[0] % 3],
    lambda self, x: self.linear(x) * ramp(x.shape[0]),
    lambda self, x: self.linear(x) * torch.from_numpy(np.arange(len(x)))[:, None],
    lambda self, x: self.linear(x) * float(x.detach().numpy().sum()),
    lambda self, x: [self.linear(row) for row in x],
    lambda self, x: self.linear(x).split(2),
    lambda self, x: self.linear(x).squeeze(),
    lambda self, x: self.linear(x).squeeze().dim(),
    lambda self, x: x.argmax(1).tolist(),
    lambda self, x: self.linear(x)[x[:, 0] > 0].shape[0] or None,
    lambda self, x: {x.shape[0]: self.linear(x)},
    lambda self, x: self.linear(x)[5],
    lambda self, x: self.linear(x) * len(x.split(2)) * len(x.unbind()),
    lambda self, x: x.new_ones(6, dtype=int).view(2 + x.shape[0] % 2, -1).tolist(),
    lambda self, x: self.linear(x).as_strided((2,), (2,)) * x.stride(0),
    lambda self, x: (x[:, :2].contiguous(), x.T.reshape(-1), x.T.contiguous()),
    writes_through(lambda y: y[:, :2].reshape(-1)),
    writes_through(lambda y: y.T.contiguous()),
    writes_through(lambda y: y[:5].T.flatten()),
    writes_through(lambda y: y[: y.shape[0] // 3, :2].contiguous()),
]


@pytest.mark.parametrize("function", ONE_GRAPH)
def test_one_trace_serves_all_sizes(function):
    with torch.no_grad():
        model = assert_alike(function, rows(5, 5, 3, 8, 2, 6))
    assert (torchmedic.stats(model).whole, runtime_of(model).attempts) == (6, 1), refusals(model)


@pytest.mark.parametrize("has_grad", [False, True])
@pytest.mark.parametrize("function", [*ONE_GRAPH, *SEVERAL])
def test_other_sizes_get_what_the_python_gives(function, has_grad):
    with torch.set_grad_enabled(has_grad):
        assert_alike(function, rows(5, 5, 6, 7, 3, 1, 1, 0, 2, 8, 5))


def test_inputs_may_have_any_layout():
    x = torch.randn(4, 8)
    layouts = (
        x[:, :4].clone(),
        x[:, :4],
        x[:, ::2],
        x[:, :4].T,
        x[:1, :4].expand(4, 4),
        x[:, 4:].T.clone(),
    )
    for function in (lambda self, x: self.linear(x) + x), (lambda self, x: x.view(-1) * 2):
        with torch.no_grad():
            assert_alike(function, [[each] for each in layouts for _ in range(3)])


@pytest.mark.parametrize("first", [math.nan, 0.0, 1, True, 2**70])
@pytest.mark.parametrize(
    "function",
    [
        lambda self, x, value: x * value,
        lambda self, x, value: x if value != value else -x,
        lambda self, x, value: x.new_full((1,), float(value)).reciprocal(),
        lambda self, x, value: torch.tensor([value]),
    ],
)
def test_a_number_among_the_arguments_may_be_any(function, first):
    x, values = torch.randn(2, 4), [first, first, 2.5, math.nan, 3.5, 3, 4, False, math.inf]
    assert_alike(function, [[x, value] for value in values])


def test_an_input_may_get_an_attribute_or_be_given_twice():
    x, y, marked = torch.randn(3, 2, 4).unbind()
    marked.gain = 2
    calls = [[x, y]] * 3 + [[marked, y], [x, x]] * 2
    assert_alike(lambda self, x, y: x * getattr(x, "gain", 1) if x is not y else -x, calls)


@pytest.mark.parametrize("make", [list, lambda: torch.ones(1)])
def test_an_argument_may_be_one_that_the_model_holds(make):
    model = torchmedic.optimize(Calls(lambda self, x, key: x * 2 if key is self.key else -x))
    model.key, x = make(), torch.randn(4)
    for _ in range(3):
        torch.testing.assert_close(model(x, make()), -x)
    assert torchmedic.stats(model).whole == 3
    with pytest.warns(UserWarning, match="its own Python runs"):
        for _ in range(3):
            torch.testing.assert_close(model(x, model.key), 2 * x)


def test_an_input_that_is_written_to_only_sometimes_is_no_mismatch():
    model = torchmedic.optimize(Calls(lambda self, x: x.div_(9) + 1 if x.max() > 1 else x * 2))
    for value in 9.0, 9.0, 1.0, 1.0, 9.0:
        x = torch.tensor([value])
        assert (model(x).item(), x.item()) == (2, 1)
    assert torchmedic.stats(model).whole == 2


def test_a_bound_method_or_a_closure_may_be_an_argument():
    model, x = torchmedic.optimize(Calls(lambda self, x, then: then(x))), torch.randn(2, 4)
    other = Calls(lambda self, x: x * self.gain)
    for gain in 1, 1, 1, 2, 2, 2, 3, 3, 3:
        other.gain = gain
        torch.testing.assert_close(model(x, other.forward), x * gain)
        torch.testing.assert_close(model(x, lambda x, gain=gain: x + gain), x + gain)
    assert torchmedic.stats(model).whole >= 9


def remembers(self, x):
    self.before, self.last = self.last, self.linear(x)
    return self.last + 1


def answers_late(self, x):
    before, self.last = self.last, self.linear(x)
    return before


@pytest.mark.parametrize("function", [remembers, answers_late])
def test_a_tensor_that_is_carried_to_the_next_call_is_never_frozen(function):
    twin = Calls(function, last=torch.zeros(2, 4), before=torch.zeros(2, 4))
    model = torchmedic.optimize(copy.deepcopy(twin))
    with torch.no_grad():
        for [x] in rows(2) * 4 + rows(2, 2, 2):
            torch.testing.assert_close((model(x), model.before), (twin(x), twin.before))


def test_what_a_call_stores_in_its_arguments_is_stored_again():
    def step(self, x, cache):
        cache.items[0] = torch.cat([cache.items[0], self.linear(x)])
        cache.rows += x.shape[0]
        return cache

    twin = Calls(step)
    model = torchmedic.optimize(copy.deepcopy(twin))
    ours, theirs = (Record(2, [torch.ones(2, 4)]) for _ in range(2))
    with torch.no_grad():
        for [x] in rows(2, 3, 2, 4, 2, 3):
            assert model(x, ours) is ours
            torch.testing.assert_close(vars(ours), vars(twin(x, theirs)))
            assert type(ours.rows) is int
    assert torchmedic.stats(model).whole == 6


def during_the_trace(monkeypatch, event):
    """It happens between two operators."""
    record, pending = Tracer._record, [event]

    def interrupted(*args):
        while pending:
            pending.pop()()
        return record(*args)

    monkeypatch.setattr(Tracer, "_record", interrupted)


def test_what_another_thread_changes_during_a_trace_stays(monkeypatch):
    model = torchmedic.optimize(Calls(lambda self, x: self.gain * self.linear(x), gain=1))
    go, done, end = (threading.Event() for _ in range(3))

    def change():
        go.wait()
        model.gain = 2
        done.set()
        end.wait()

    (thread := threading.Thread(target=change, daemon=True)).start()
    during_the_trace(monkeypatch, lambda: (go.set(), done.wait()))
    x = torch.randn(2, 4)
    first = model(x)
    end.set()
    thread.join()
    for _ in range(3):
        torch.testing.assert_close(model(x), 2 * first)


@pytest.mark.parametrize("error", [TimeoutError, KeyboardInterrupt])
def test_a_signal_during_a_trace_reaches_the_program_and_leaves_nothing(monkeypatch, error):
    def without_gradients(self, x):
        torch.set_grad_enabled(False)
        y = self.linear(x) * 2
        torch.set_grad_enabled(True)
        return y

    def handler(number, frame):
        raise error

    model, x = torchmedic.optimize(Calls(without_gradients)), torch.randn(2, 4)
    before, plain = signal.signal(signal.SIGUSR1, handler), dict(vars(builtins))
    during_the_trace(monkeypatch, lambda: signal.raise_signal(signal.SIGUSR1))
    with pytest.raises(error):
        model(x)
    signal.signal(signal.SIGUSR1, before)
    assert torch.is_grad_enabled() and gc.isenabled() and vars(builtins) == plain
    torch.testing.assert_close(model(x), 2 * F.linear(x, *model.linear.parameters()))
    assert torchmedic.stats(model).whole == 1


def test_a_finalizer_is_never_cut_short_by_a_trace(capsys):
    class Cycle:
        def __del__(self):
            print("closed")

    def litter(*_):
        cycle = Cycle()
        cycle.me = cycle

    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(30))).eval()
    with pytest.MonkeyPatch.context() as patch:
        during_the_trace(patch, litter)
        torchmedic.optimize(model)(torch.randn(2, 4))
    gc.collect()
    assert capsys.readouterr().out == "closed\n" and torchmedic.stats(model).whole == 1
