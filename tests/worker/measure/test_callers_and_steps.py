"""The worker's side of a threaded server and of a training step."""

import threading
import time
from collections import Counter

import inprocess
import pytest
import torch
from torch import nn

from torchmedic.engine.verify.accuracy import AccuracyCheck
from torchmedic.engine.verify.probes import make_probes
from torchmedic.records.protocol.measure import ServeWindow, TimeBlock, WarmUp
from torchmedic.records.run import Variant
from torchmedic.worker.load import variant
from torchmedic.worker.load.training import TrainingStep
from torchmedic.worker.measure.callers import Callers
from torchmedic.worker.routes import answer
from torchmedic.worker.state import State
from torchmedic.workloads.workload import Workload

PATIENCE = 60


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.threads = Counter()

    def forward(self, x):
        assert torch.is_inference_mode_enabled()
        self.threads[threading.get_ident()] += 1
        return super().forward(x)


class WrongBackward(torch.autograd.Function):
    """Its gradient is doubled where the input is channels-last."""

    @staticmethod
    def forward(context, x):
        context.scale = 1 if x.is_contiguous() else 2
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return context.scale * gradient


class Faulty(nn.Module):
    def forward(self, x):
        return WrongBackward.apply(x)


def faulty_net():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), Faulty(), nn.Dropout(), nn.Conv2d(4, 2, 1)
    return nn.Sequential(*layers)


def discriminator():
    hooked = nn.utils.spectral_norm(nn.Conv2d(3, 4, 3))
    parametrized = nn.utils.parametrizations.spectral_norm(nn.Conv2d(4, 4, 1))
    return nn.Sequential(hooked, nn.LeakyReLU(0.2, inplace=True), parametrized)


def test_just_that_many_calls_run_at_once():
    together, running, seen = threading.Barrier(3), [], []

    def serve(call):
        running.append(call)
        together.wait(PATIENCE)
        seen.append(len(running))
        together.wait(PATIENCE)
        running.remove(call)
        return call

    assert Callers(threads=6, at_once=3).map(serve, range(12)) == list(range(12))
    assert set(seen) == {3}


def test_an_error_on_a_thread_reaches_the_caller_and_the_thread_goes_on():
    callers = Callers(threads=2, at_once=1)
    with pytest.raises(ZeroDivisionError):
        callers.map(lambda n: 1 / n, [1, 0, 2])
    assert callers.map(lambda n: 1 / n, [1, 2, 4]) == [1, 0.5, 0.25]


def test_every_thread_is_warmed_up_and_takes_its_turn_across_blocks():
    state = State(None)
    variant.build(state, Workload(f"{__name__}:Counting", ["1x4"], callers=5))
    answer(state, WarmUp())
    assert list(state.model.threads.values()) == [1] * 5
    for start in range(0, 6, 2):
        samples = answer(state, TimeBlock(start, 2, replay=True, lead=False))
        assert (len(samples["latency"]), len(samples["rss"])) == (2, 2)
    window = answer(state, ServeWindow(time.monotonic(), 0, "queue", 0, count=4))
    assert len(window.latency) == 4
    assert list(state.model.threads.values()) == [3] * 5
    assert threading.get_ident() not in state.model.threads


def test_a_step_does_not_go_back_through_a_frozen_backbone():
    model, reached = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 2)), []
    model[0].register_forward_hook(lambda module, args, out: reached.append(out.requires_grad))
    model[1].weight.register_hook(lambda gradient: reached.append("head"))
    TrainingStep(model, of_inputs=False)(torch.randn(3, 4))
    assert reached == [False, "head"]


def admit_channels_last(name):
    workload = Workload(f"{__name__}:{name}", ["2x3x8x8"], train=True)
    with inprocess.session() as session:
        info = session.describe(workload)
        probes = make_probes(session, workload, info, 1000)
        accuracy = AccuracyCheck(session, workload, info, probes, grad=True)
        return accuracy.admit(Variant({"layout": "channels_last"})), session.run.findings


def test_spectral_norm_moves_with_each_call_and_is_no_wrong_gradient():
    checked, findings = admit_channels_last("discriminator")
    assert (checked.passed, checked.variant.layers, findings) == (True, {}, [])


def test_a_layer_whose_gradient_is_wrong_in_channels_last_is_found_and_left_alone():
    checked, findings = admit_channels_last("faulty_net")
    assert checked.passed
    assert checked.variant.layers == {"2": {"rewrite": False}}
    [finding] = findings
    assert (finding.module, finding.evidence["gradient"]) == ("2", "input")
