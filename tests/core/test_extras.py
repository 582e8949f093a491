"""What the plain install has, and what it says when a command needs more."""

import sys

import numpy
import pytest

import torchmedic
from torchmedic.cli.app import run_command


@pytest.fixture(autouse=True)
def without_scipy(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "scipy", None)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("command", ["doctor", "check", "bench"])
def test_a_function_that_measures_names_the_extra(command):
    with pytest.raises(torchmedic.TorchmedicError, match=r"(?s)scipy.*torchmedic\[doctor\]"):
        getattr(torchmedic, command)("demo")


@pytest.mark.parametrize("words", ["report a.json", "compare a.json b.json", "scan a.npz"])
def test_a_command_that_reports_names_the_extra(words, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    numpy.savez("a.npz", weight=numpy.ones(3))
    with pytest.raises(SystemExit, match="2"):
        run_command(words.split())
    assert 'hint: pip install "torchmedic[doctor]"' in capsys.readouterr().err
