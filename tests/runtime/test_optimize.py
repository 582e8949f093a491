"""Graphs without a recipe are checked, never slower, visible, and harmless when they fail."""

import math
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from nets import Calls, assert_served, layers, residual_net
from torch import nn
from ways import start_watching

import torchmedic
from torchmedic.capture.inject.matching import _summarise
from torchmedic.graph.program import Program
from torchmedic.runtime.model import runtime_of
from torchmedic.runtime.serving.version import Version

X = torch.randn(3, 64)
IS_TOO_SLOW = Version.is_too_slow


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)).eval()


def test_it_gives_the_model_itself_with_nothing_stored_in_it():
    model = mlp()
    before = [dict(vars(module)) for module in model.modules()]
    assert torchmedic.optimize(model) is model
    assert_served(mlp(), model, X)
    assert [vars(module) for module in model.modules()] == before
    assert torchmedic.optimize(model) is model and torchmedic.stats(model).whole == 2


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("bert", {}, "takes an nn.Module, not a str"),
        (mlp(), {"quantize": "int3"}, "int3"),
        (mlp(), {"metric": "cosine"}, "go together"),
        (mlp(), {"quantize": "int8", "metric": "cosin", "min_score": 0.9}, "cosin"),
        (mlp(), {"quantize": "int8", "metric": "cosine", "min_score": 99}, "out of range"),
    ],
)
def test_bad_arguments_are_explained(model, options, message):
    with pytest.raises(torchmedic.TorchmedicError, match=message):
        torchmedic.optimize(model, **options)


def test_without_a_model_it_takes_those_made_before_and_after(watching):
    class Early(nn.Linear):
        def forward(self, x):
            return super().forward(x) + 1

    early = Early(64, 2).eval()
    assert torchmedic.optimize() is None
    for model in early, mlp():
        for _ in range(4):
            model(X)
        assert torchmedic.stats(model).whole >= 2


def test_it_can_be_switched_off(watching, monkeypatch):
    monkeypatch.setenv("TORCHMEDIC", "off")
    torchmedic.optimize()
    model = torchmedic.optimize(mlp())
    assert torch.equal(model(X), mlp()(X))
    assert runtime_of(model) is None and torchmedic.stats(model).fast == 0


def test_a_model_that_has_used_little_time_or_trains_is_left_alone(watching, monkeypatch):
    training = start_watching(mlp().train())
    for _ in range(4):
        training(X).sum().backward()
    assert torchmedic.stats(training).reasons == {"it is in training mode, with gradients on": 4}
    monkeypatch.setattr("torchmedic.runtime.model._MIN_SECONDS", math.inf)
    model = mlp()
    for _ in range(4):
        model(X)
    assert (torchmedic.stats(model).fallback, runtime_of(model).attempts) == (4, 0)


def test_a_graph_that_is_slower_than_its_python_is_dropped(monkeypatch):
    monkeypatch.setattr("torchmedic.runtime.serving.graphs._SECONDS_PER_MODULE", 1e6)
    monkeypatch.setattr(Version, "is_too_slow", lambda version, *_: IS_TOO_SLOW(version, 2, 1))
    model = torchmedic.optimize(nn.Linear(64, 4))
    for _ in range(10):
        torch.testing.assert_close(model(X), F.linear(X, model.weight, model.bias))
    assert torchmedic.stats(model).reasons == {"its graph is no faster than its Python": 6}


def test_checks_get_rarer_and_the_same_input_keeps_giving_the_same_bits():
    model, counts = torchmedic.optimize(mlp()), []
    with torch.no_grad():
        first = model(X)
        for _ in range(3):
            assert all(torch.equal(model(X), first) for _ in range(200))
            counts.append(torchmedic.stats(model).checked)
    assert counts == [3, 3, 4]


@pytest.mark.parametrize("good_calls", [0, 3])
def test_after_a_mismatch_the_python_answers_and_one_warning_says_so(monkeypatch, good_calls):
    model, twin, run = torchmedic.optimize(mlp()), mlp(), Program.run
    with torch.no_grad():
        for _ in range(good_calls):
            model(X)
        monkeypatch.setattr(Program, "run", lambda *args: [each + 1 for each in run(*args)])
        with pytest.warns(UserWarning, match="gave an error of .* its own Python runs") as caught:
            while not caught.list:
                output = model(X)
            assert torch.equal(output, twin(X))
            assert all(torch.equal(model(X), output) for _ in range(20))
    assert len(caught) == 1
    assert torchmedic.stats(model).reasons == {"its graph did not match its Python": 21}


STAGES = {
    "load": "kernels.native.library.load",
    "arguments": "graph.trace.objects.Flat._add_object",
    "state": "graph.trace.state.State._add_class",
    "watch": "graph.trace.watch.Watch._note_builtin",
    "trace": "graph.trace.tracer.Tracer._result",
    "lower": "runtime.serving.version.lower",
    "guards": "graph.guards.Guards.hold",
    "weights": "graph.weights.WeightGuards.hold",
    "replay": "graph.program.Program._execute",
    "check": "runtime.serving.version.rounding_error",
    "finish": "graph.trace.record.Trace.finish",
}


@pytest.mark.parametrize(
    ("stage", "is_warm"),
    [(stage, False) for stage in STAGES]
    + [(stage, True) for stage in ("guards", "replay", "check", "finish")],
)
def test_a_fault_of_ours_leaves_the_right_answers_and_one_warning(
    stage, is_warm, watching, faults, monkeypatch, capsys
):
    def fail(*args, **kwargs):
        raise ZeroDivisionError("planted")

    expected, model = mlp()(X), start_watching(mlp())
    for _ in range(2 * is_warm):
        model(X)
    monkeypatch.setattr(f"torchmedic.{STAGES[stage]}", fail)
    for _ in range(6):
        torch.testing.assert_close(model(X), expected)
    [line] = capsys.readouterr().err.splitlines()
    assert "runs as written" in line and "ZeroDivisionError: planted" in line
    assert faults.pop() and torchmedic.stats(model).fallback >= 4


@pytest.mark.parametrize(("verbosity", "count"), [("quiet", 0), ("normal", 1), ("verbose", 3)])
def test_run_says_when_it_takes_effect_and_sums_up(verbosity, count, watching, monkeypatch, capsys):
    summarised = []
    for module in "runtime.model", "capture.inject.matching":
        monkeypatch.setattr(f"torchmedic.{module}.summarised", summarised)
    model = start_watching(mlp(), verbosity=verbosity)
    with torch.no_grad():
        for _ in range(10):
            model(X)
        model[1].register_forward_hook(lambda *args: print(end=""))
        while not torchmedic.stats(model).fast > torchmedic.stats(model).whole:
            model(X)
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == count
    assert not lines or "Sequential runs as a graph, checked against its own call" in lines[0]
    _summarise(of_all=False)
    stats, summary = torchmedic.stats(model), capsys.readouterr().err
    assert f"Sequential: {stats.fast} of {stats.fast + stats.fallback} calls served" in summary
    assert "mainly because" in summary and f"{stats.checked} checked, worst error" in summary


def test_quantize_reports_its_score():
    model = torchmedic.optimize(mlp(), quantize="int8", metric="cosine", min_score=0.99)
    assert 1e-5 < (model(X) - mlp()(X)).abs().max() < 0.05
    assert 0.99 < torchmedic.stats(model).score < 1
    assert (
        f"cosine {torchmedic.stats(model).score:.4f}" in runtime_of(model).context.counts.summary()
    )


def test_under_the_score_a_model_goes_back_to_its_exact_graph():
    model = torchmedic.optimize(mlp(), quantize="int8", metric="cosine", min_score=1)
    with pytest.warns(UserWarning, match="goes back from int8 to its exact graph") as caught:
        assert_served(mlp(), model, X)
    assert len(caught) == 1 and not any(layer.precision for layer in layers(model).values())


def test_a_score_that_falls_on_a_later_call_counts_too():
    model = torchmedic.optimize(mlp(), quantize="int8", metric="cosine", min_score=0.99)
    with torch.no_grad():
        model(X)
    runtime_of(model).context.counts.score_sum = 0
    with pytest.warns(UserWarning, match="goes back"), torch.no_grad():
        model(X), model(X)
    assert_served(mlp(), model, X)


def test_many_threads_may_call_while_one_learns_and_another_writes():
    model, twin = torchmedic.optimize(residual_net()), residual_net()
    images = [torch.randn(n % 3 + 1, 3, 16 + n, 16) for n in range(8)]
    start, expected = threading.Barrier(8), [twin(x) for x in images]

    def serve(number):
        start.wait()
        with [torch.no_grad, torch.inference_mode][number % 2]():
            for step in range(12):
                index = (number + step) % len(images)
                torch.testing.assert_close(model(images[index]), expected[index])
                if (number, step % 4) == (0, 0):
                    model.step = step
                    model[4].conv1.weight.data.mul_(1)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(serve, range(8)))
    finally:
        sys.setswitchinterval(interval)
    assert model.step == 8 and torchmedic.stats(model).fast


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_at_any_moment_leaves_it_working(way):
    model, expected = way(Calls(lambda self, x: self.body(x), body=mlp())), mlp()(X)
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    with torch.no_grad():
        for _ in range(25):
            try:
                signal.setitimer(signal.ITIMER_VIRTUAL, random.uniform(1e-3, 1e-2), 0.05)
                while True:
                    model(X)
            except KeyboardInterrupt:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            assert not torch.is_grad_enabled() and sys.getprofile() is None
            torch.testing.assert_close(model(X), expected)
    signal.signal(signal.SIGVTALRM, before)
    assert not torch.overrides.has_torch_function((X,))
    assert_served(mlp(), torchmedic.optimize(mlp()), X)
