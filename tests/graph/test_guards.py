"""A graph stands in for the Python only while nothing that it reads has changed."""

import contextvars
import dataclasses
import enum
import functools
import gc
import itertools
import logging
import operator
import os
import random
import threading
import time
import types
import warnings
from collections import Counter, OrderedDict, deque

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from nets import Calls, refusals
from torch import nn
from ways import start_watching

import torchmedic
from torchmedic.runtime.serving import graphs

X = torch.randn(3, 4)
GAIN = 1.0


def settings_module(name="settings"):
    module = types.ModuleType(name)
    module.gain = 1.0
    return module


def gain_of(settings):
    return settings.gain


@dataclasses.dataclass(slots=True)
class Slots:
    gain: float = 1.0


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def deep():
    return Holder(a=Holder(b=Holder(c=Holder(gain=1.0))))


def closure():
    gain = 1.0

    def put(value):
        nonlocal gain
        gain = value

    return Holder(get=lambda: gain, put=put)


def by_path(value, path):
    return functools.reduce(getattr, path.lower().split("/"), value)


def with_default(gain=1.0):
    return gain


def aliased():
    table = {"rows": [1.0] * 999}
    return Holder(used=table, spare=table, first=table)


def set_item(key):
    return lambda state: operator.setitem(state, key, 2.0)


def set_gain(state):
    state.gain = 2.0


# How to make some state, how to read a number from it, and how to change that.
def member_with_gain():
    member = enum.Enum("Mode", "FAST").FAST
    member.gain = 1.0
    return member


STATES = {
    "attribute": (lambda: Holder(gain=1.0), gain_of, set_gain),
    "slot": (Slots, gain_of, set_gain),
    "enum member": (member_with_gain, gain_of, set_gain),
    "class attribute": (
        lambda: type("C", (), {"gain": 1.0})(),
        gain_of,
        lambda s: set_gain(type(s)),
    ),
    "shadowed class attribute": (lambda: type("C", (), {"gain": 1.0})(), gain_of, set_gain),
    "class": (
        lambda: type("C", (), {"gain": 1.0})(),
        gain_of,
        lambda state: setattr(state, "__class__", type("D", (), {"gain": 2.0})),
    ),
    "class's dict by a computed name": (
        lambda: type("C", (), {"table_1": {0: 1.0}})(),
        lambda state: getattr(state, f"table_{len([state])}")[0],
        lambda state: set_item(0)(state.table_1),
    ),
    "module": (settings_module, gain_of, set_gain),
    "module by a computed name": (settings_module, lambda s: by_path(s, "GAIN"), set_gain),
    "absent from a module": (
        lambda: types.ModuleType("m"),
        lambda s: getattr(s, "gain", 1),
        set_gain,
    ),
    "absent from a function": (lambda: lambda: 0, lambda s: getattr(s, "gain", 1), set_gain),
    "absent from a tensor": (lambda: torch.ones(1), lambda s: getattr(s, "gain", 1), set_gain),
    "far, by computed names": (
        deep,
        lambda s: by_path(s, "A/B/C/GAIN"),
        lambda s: set_gain(s.a.b.c),
    ),
    "long, by a computed name": (
        lambda: Holder(rows=[1.0] * 999),
        lambda state: by_path(state, "ROWS")[5],
        lambda state: set_item(5)(state.rows),
    ),
    "long, under two names": (
        aliased,
        lambda state: state.used["ROWS".lower()][5],
        lambda state: set_item(5)(state.spare["rows"]),
    ),
    "vars": (lambda: Holder(gain=1.0), lambda state: sum(vars(state).values()), set_gain),
    "far, by attrgetter": (
        deep,
        lambda state: operator.attrgetter("a.b.c.gain")(state),
        lambda state: set_gain(state.a.b.c),
    ),
    "long, through vars": (
        lambda: Holder(rows=[1.0] * 999),
        lambda state: vars(state)["ROWS".lower()][5],
        lambda state: set_item(5)(state.rows),
    ),
    "key": (lambda: {Holder(gain=1.0): 0}, lambda s: gain_of(*s), lambda s: set_gain(*s)),
    "order": (
        lambda: OrderedDict({1: 0, 2: 0}),
        lambda s: next(iter(s)),
        lambda s: s.move_to_end(1),
    ),
    "set": (set, lambda state: len(state) + 1, lambda state: state.add(0)),
    "deque": (lambda: deque([1.0], 1), sum, lambda state: state.append(2.0)),
    "closure": (closure, lambda state: state.get(), lambda state: state.put(2.0)),
    "keyword default": (
        lambda: lambda *, gain=1.0: gain,
        lambda state: state(),
        lambda state: setattr(state, "__kwdefaults__", {"gain": 2.0}),
    ),
    "first default": (
        lambda: lambda: 1.0,
        lambda state: state() * (state.__defaults__ or (1,))[0],
        lambda state: setattr(state, "__defaults__", (2,)),
    ),
    "code": (
        lambda: lambda: 1.0,
        lambda state: state(),
        lambda state: setattr(state, "__code__", (lambda: 2.0).__code__),
    ),
    "default": (
        lambda: types.FunctionType(with_default.__code__, globals(), None, (1.0,)),
        operator.call,
        lambda state: setattr(state, "__defaults__", (2.0,)),
    ),
    "partial": (
        lambda: functools.partial(with_default, gain=1.0),
        operator.call,
        lambda state: set_item("gain")(state.keywords),
    ),
    "context variable": (
        lambda: contextvars.ContextVar("v"),
        lambda s: s.get(1),
        lambda s: s.set(2),
    ),
    "tensor's value": (lambda: torch.ones(()), float, lambda state: state.data.add_(1)),
    "tensor's size": (lambda: torch.ones(1), len, lambda s: setattr(s, "data", torch.ones(2))),
    "cleared cache": (
        lambda: (lambda table: (table, functools.cache(lambda: table[0])))([1.0]),
        lambda state: state[1](),
        lambda state: (set_item(0)(state[0]), state[1].cache_clear()),
    ),
}


def assert_follows(model, gain, change):
    torchmedic.optimize(model)
    with torch.no_grad():
        for _ in range(4):
            torch.testing.assert_close(model(X), model.linear(X) * gain)
        assert torchmedic.stats(model).whole >= 2, refusals(model)
        change()
        with warnings.catch_warnings(action="error"):
            for _ in range(3):
                torch.testing.assert_close(model(X), model.linear(X) * 2 * gain)


@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize("name", STATES)
def test_a_change_of_state_takes_effect(name, is_global, monkeypatch):
    make, read, change = STATES[name]
    state = make()
    if is_global:
        monkeypatch.setitem(globals(), "GAIN", state)
        model = Calls(lambda self, x: self.linear(x) * read(GAIN))
    else:
        model = Calls(lambda self, x: self.linear(x) * read(self.state), state=state)
    assert_follows(model, 1, lambda: change(state))


def test_a_change_of_a_global_or_of_the_environment_takes_effect(monkeypatch):
    model = Calls(lambda self, x: self.linear(x) * GAIN * int(os.environ.get("GAIN", "1")))
    assert_follows(model, 1, lambda: monkeypatch.setenv("GAIN", "2"))
    assert_follows(model, 2, lambda: monkeypatch.setitem(globals(), "GAIN", 2))


def test_a_function_that_is_found_by_its_name_may_be_patched(monkeypatch):
    monkeypatch.setattr(F, "scaled", lambda x: x, raising=False)
    model = Calls(lambda self, x: getattr(F, self.act)(self.linear(x)), act="scaled")
    assert_follows(model, 1, lambda: monkeypatch.setattr(F, "scaled", lambda x: 2 * x))


def test_an_array_is_read_on_each_call():
    model = Calls(
        lambda self, x: self.linear(x) * float(by_path(self, "GAINS")[0]), gains=np.ones(1)
    )
    torchmedic.optimize(model)
    for gain in range(5):
        model.gains[0] = gain
        torch.testing.assert_close(model(X), model.linear(X) * gain)
    assert "whose state cannot be seen" in refusals(model)[""]


def test_a_logger_that_is_switched_on_later_gets_each_message_once(caplog):
    model = Calls(lambda self, x: self.log.debug("%d rows", x.shape[0]) or self.linear(x))
    model.log = logging.getLogger("served")
    torchmedic.optimize(model)
    for level in logging.INFO, logging.DEBUG, logging.INFO:
        caplog.set_level(level, "served")
        for _ in range(4):
            model(X)
        assert torchmedic.stats(model).whole
    assert caplog.messages == ["3 rows"] * 4


def counts_in_a_class(self, x):
    type(self.state).calls += 1


def counts_in_a_function(self, x):
    self.tally.calls = getattr(self.tally, "calls", 0) + 1


def counts_in_a_global(self, x):
    global GAIN
    GAIN += 1


def counts_in_a_view(self, x):
    self.count[:1].add_(1)


def is_interrupted_by_a_draw(self, x):
    self.state.depth += 1
    torch.rand(1)
    self.state.depth -= 1


def leaves_its_size_everywhere(self, x):
    type(self.state).rows = self.state.rows = self.sizes[0] = x.shape[0]
    self.recent.append(x.shape[0])


def leaves_a_tensor_in_its_class(self, x):
    type(self.state).rows = x.sum()


EFFECTS = [
    counts_in_a_class,
    counts_in_a_function,
    counts_in_a_global,
    counts_in_a_view,
    is_interrupted_by_a_draw,
    leaves_its_size_everywhere,
    leaves_a_tensor_in_its_class,
    lambda self, x: print("called", x.shape),
    lambda self, x: self.write("called\n"),
    lambda self, x: list(map(print, ["called"])),
    lambda self, x: functools.partial(print, "called")(),
    lambda self, x: list(map(self.sizes.append, [1])),
    lambda self, x: warnings.warn("called", stacklevel=1),
    lambda self, x: self.counter.update("a"),
    lambda self, x: by_path(self, "LONG").append(1),
    lambda self, x: next(self.steps),
    lambda self, x: random.random(),
    lambda self, x: np.random.rand(),
    lambda self, x: torch.rand(1),
    lambda self, x: F.dropout(x, 0.5),
    lambda self, x: torch.manual_seed(len(x)),
    lambda self, x: time.sleep(0),
    lambda self, x: x.mul_(2),
    lambda self, x: x.numpy().fill(1),
    lambda self, x: torch.add(self.count, 1, out=self.count),
    lambda self, x: F.batch_norm(x, self.count, torch.ones(4), training=True),
    lambda self, x: F.embedding(torch.tensor([0]), self.linear.weight, max_norm=0.01),
    lambda self, x: x.sum() > 0 and print("positive"),
]


@pytest.fixture(params=[None, 1e-4], ids=["waiting", "busy"])
def another_thread(request):
    done = threading.Event()
    thread = threading.Thread(target=lambda: list(iter(lambda: done.wait(request.param), True)))
    thread.start()
    yield
    done.set()
    thread.join()


@pytest.mark.usefixtures("another_thread")
@pytest.mark.parametrize("effect", EFFECTS)
def test_an_effect_is_neither_lost_nor_repeated(effect, capsys, monkeypatch):
    def program(tune):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        monkeypatch.setitem(globals(), "GAIN", 0)
        model = Calls(lambda self, x: (effect(self, x), self.linear(x))[1], tally=lambda: 0)
        state = model.state = type("State", (), {"calls": 0, "depth": 0, "rows": 0})()
        model.sizes, model.long, model.recent = [0], [0] * 999, deque([0], 1)
        model.steps, model.counter, model.count = itertools.count(), Counter(), torch.zeros(4)
        model.write = functools.partial(print, end="")
        tune(model)
        inputs, seen = [torch.full((n, 4), n - 3.5) for n in (3, 3, 3, 3, 5, 5, 3, 2)], []
        with warnings.catch_warnings(record=True, action="always") as caught, torch.no_grad():
            for x in inputs:
                torch.testing.assert_close(model(x), F.linear(x, *model.linear.parameters()))
                kept = state.rows, type(state).rows, *model.sizes, *model.recent
                seen.append([(type(each), repr(each)) for each in kept])
        assert torchmedic.stats(model).fast if tune is torchmedic.optimize else True
        draws = random.random(), np.random.rand(), torch.rand(1).item()
        counts = state.calls, state.depth, vars(model.tally), GAIN, model.counter, len(model.long)
        values = [each.tolist() for each in (*inputs, model.count, model.linear.weight)]
        return seen, draws, counts, values, next(model.steps), len(caught), capsys.readouterr()

    assert program(torchmedic.optimize) == program(lambda model: model)


def test_what_the_garbage_collector_runs_is_no_part_of_a_call():
    model = torchmedic.optimize(Calls(lambda self, x: self.linear(x) * len([[]] * 99)))
    thresholds = gc.get_threshold()
    gc.callbacks.append(lambda *_: time.sleep(0))
    gc.set_threshold(3, 10**6, 10**6)
    try:
        model(X)
    finally:
        gc.callbacks.pop()
        gc.set_threshold(*thresholds)
    assert torchmedic.stats(model).whole == 1 and gc.isenabled()


def test_the_reason_names_the_users_line(capsys, watching):
    model = start_watching(Calls(lambda self, x: self.linear(x) * time.time()), verbosity="verbose")
    for _ in range(3):
        model(X)
    assert f"Calls has no graph: it calls time.time ({__file__}:" in capsys.readouterr().err


def test_a_model_that_keeps_changing_stops_being_traced(monkeypatch):
    monkeypatch.setattr("torchmedic.runtime.serving.graphs._SECONDS_PER_MODULE", 1e6)
    model = torchmedic.optimize(Calls(lambda self, x: self.linear(x) * self.gain))
    for step in range(20):
        model.gain = step + 0.5
        torch.testing.assert_close(model(X), F.linear(X, *model.linear.parameters()) * model.gain)
    assert torchmedic.stats(model).whole == 8


def test_a_lazy_layer_gets_a_graph_once_it_has_its_weights():
    model = torchmedic.optimize(nn.Sequential(nn.LazyLinear(2)).eval())
    for _ in range(3):
        torch.testing.assert_close(model(X), F.linear(X, *model.parameters()))
    assert torchmedic.stats(model).whole


def test_large_arguments_are_not_looked_at_on_each_call(monkeypatch):
    looks, flat, now = [], graphs.Flat, itertools.count()
    monkeypatch.setattr(graphs, "Flat", lambda value: looks.append(1) or flat(value))
    monkeypatch.setattr(graphs, "perf_counter", lambda: next(now))
    model = torchmedic.optimize(Calls(lambda self, x: x[0] * len(x)))
    with torch.no_grad():
        for large in [X, *range(50_000)], [X, *([n] for n in range(3000))]:
            for _ in range(100):
                torch.testing.assert_close(model(large), X * len(large))
        assert len(looks) <= 4 and "too many objects" in str(torchmedic.stats(model).reasons)
        for _ in range(60):
            model([X])
    assert torchmedic.stats(model).whole
