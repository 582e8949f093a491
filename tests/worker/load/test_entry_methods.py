"""Requests enter a model by the method that `--call` names, with arguments of their own."""

import pytest
import torch
from torch import nn

import torchmedic
from torchmedic.core.errors import TorchmedicError
from torchmedic.worker.call import Call
from torchmedic.worker.load.requests import Given, require_method

ENCODER = """
import torch
from torch import nn

class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.project = nn.Embedding(128, 32), nn.Linear(32, 16)

    def forward(self, ids):
        raise AssertionError("only encode may be called")

    def encode(self, texts):
        assert texts, "an earlier call has used this list up"
        rows = []
        while texts:
            rows.append(self.table(torch.tensor(list(texts.pop().encode()))).mean(0))
        return self.project(torch.stack(rows)).numpy()

def build():
    return Encoder(), [(["one text"],), (["two", "longer texts"],)]
"""


def test_check_and_bench_enter_by_the_method_with_fresh_arguments(tmp_path):
    (tmp_path / "encoder.py").write_text(ENCODER)
    target = f"{tmp_path}/encoder.py:build"
    checked = torchmedic.check(target, call="encode", vary={"prepack": ["on"]})
    assert {result.status for result in checked.results} == {"ok"}
    timed = torchmedic.bench(target, call="encode", quick=True)
    assert {result.status for result in timed.results} == {"ok"}


def test_a_copy_has_its_own_containers_and_shares_modules():
    assistant = nn.Linear(1, 1)
    call = Call(([],), {"cache": {"keys": torch.ones(1)}, "assistant": assistant}, "generate")
    copied = call.copy()
    copied.args[0].append(1)
    copied.kwargs["cache"]["keys"].zero_()
    assert call.args == ([],)
    assert call.kwargs["cache"]["keys"].item() == 1
    assert copied.kwargs["assistant"] is assistant
    assert copied.method == "generate"


def test_streamers_and_callbacks_are_never_replayed():
    kwargs = {"streamer": object(), "callback": print, "callback_steps": 2, "stopping_criteria": []}
    request = Given([Call((), kwargs, "generate")], seed=0).get(0)
    assert request.kwargs == {"callback_steps": 2, "stopping_criteria": []}


def test_a_mistyped_method_is_named():
    with pytest.raises(TorchmedicError, match="forwards"):
        require_method(nn.Linear(1, 1), "forwards")
