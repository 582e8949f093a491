"""The choice of kernels, with made-up times."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from torchmedic.kernels.native import library
from torchmedic.records.run import Variant
from torchmedic.worker.load.requests import Call
from torchmedic.worker.measure import kernel_choice

pytestmark = pytest.mark.skipif(not library.is_available(), reason="the kernels are not built")


def choose(monkeypatch, seconds_by_kernel, lean=False):
    """The kernel that each hinted layer gets, when any kernel not listed takes a second."""
    time_for_real = kernel_choice._Contest._time

    def made_up_time(self, kernel, *arguments):
        time_for_real(self, kernel, *arguments)
        return seconds_by_kernel.get(kernel.name, 1.0)

    monkeypatch.setattr(kernel_choice._Contest, "_time", made_up_time)
    convs = [nn.Conv2d(16, 16, 3, padding=1) for _ in range(2)]
    model = nn.Sequential(*convs, nn.Linear(8, 4)).eval()
    call = Call((torch.randn(1, 16, 8, 8),), {})
    requests = SimpleNamespace(get=lambda index: call, probe=lambda *kind: call)
    state = SimpleNamespace(original=model, requests=requests)
    hints = kernel_choice.choose(state, Variant({"kernels": "native"}), 0, lean)
    return {name: hint["kernel"] for name, hint in hints.items()}


def test_the_fastest_kernel_goes_to_every_layer_of_its_kind(monkeypatch):
    chosen = choose(monkeypatch, {"winograd2": 0.5, "torch": 0.8})
    assert chosen == {"0": "winograd2", "1": "winograd2", "2": "torch"}


def test_a_gain_within_the_noise_changes_nothing(monkeypatch):
    assert choose(monkeypatch, {"torch": 0.97}) == {}


def test_a_lean_choice_never_makes_weights_larger(monkeypatch):
    chosen = choose(monkeypatch, {"winograd2": 0.1, "winograd4": 0.1}, lean=True)
    assert chosen == {"0": "winograd4-lean", "1": "winograd4-lean"}
