"""No timed call makes a graph, and each is served as `run` would serve it."""

import subprocess
import sys

import pytest
import torch
from profiled import hold
from torch import nn

import torchmedic
from torchmedic.worker.call import Call
from torchmedic.worker.generation import time_generation
from torchmedic.worker.load.models import BUILT_IN
from torchmedic.worker.measure import timing
from torchmedic.worker.settling import attempts, refusals, versions_for

GRAPH = {"graph": "on"}


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        return self.layer(x).relu() if x.shape[0] % 2 else self.layer(x)


class InParts(nn.Sequential):
    def forward(self, x):
        print(end="")
        return super().forward(x)


@pytest.mark.parametrize("build", [Branching, lambda: InParts(InParts(Branching()))])
def test_a_block_that_made_a_graph_is_timed_again(monkeypatch, build):
    state = hold(build(), shapes=["1..9x8"], knobs=GRAPH)
    monkeypatch.setattr(timing, "_time", graphs_made_by)
    before = attempts(state.model)
    samples = timing.block(state, start=0, count=12, replay=False, lead=False)
    assert attempts(state.model) > before and samples["latency"] == [0] * 12


def graphs_made_by(state, call):
    before = attempts(state.model)
    call.to(state.model)
    return attempts(state.model) - before


def test_a_built_in_model_is_one_graph_as_a_users_would_be():
    model = hold(BUILT_IN["demo"]().model, shapes=["1x3x32x32"], knobs=GRAPH).model
    assert len(versions_for(model, Call((torch.randn(1, 3, 32, 32),), {}))) == 1
    assert refusals(model) == {}


class Writer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(8, 8), nn.Linear(8, 8)

    def forward(self, ids):
        return self.head(self.embed(ids))

    def generate(self, ids):
        for _ in range(6):
            ids = torch.cat([ids, self(ids)[:, -1:].argmax(2)], 1)
        return ids


def test_each_timed_step_of_a_generation_is_one_graph_that_was_made_before():
    ids = torch.tensor([[1, 2, 3]])
    model, call = hold(Writer(), ids, knobs=GRAPH).model, Call((ids,), {}, "generate")
    versions_for(model, call)
    before, whole = attempts(model), torchmedic.stats(model).whole
    with torch.inference_mode():
        assert time_generation(model, call, seed=0).tokens == 6
    assert (attempts(model), torchmedic.stats(model).whole) == (before, whole + 6)


def test_a_worker_without_a_graph_knob_imports_nothing_that_makes_graphs():
    code = """
import sys
from torchmedic.records.protocol.load import Load
from torchmedic.records.run import Variant
from torchmedic.worker.routes import answer
from torchmedic.worker.state import State
from torchmedic.workloads.workload import Workload
answer(State(None), Load(Workload("demo"), Variant()))
print(*(name for name in sys.modules if name.startswith("torchmedic.graph.")))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert set(done.stdout.split()) <= {"torchmedic.graph.options", "torchmedic.graph.weights"}
