"""The command line, in a process from which what Windows lacks has been taken away."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

DATA = Path(__file__).parents[1] / "data"
AS_ON_WINDOWS = """
import os, signal, sys
import filelock, numpy, psutil, rich.console, typer  # Each has its own code for Windows.

for name in ("SIGHUP", "SIGKILL", "SIGPIPE", "SIGXFSZ", "SIGSTOP", "SIGCONT"):
    delattr(signal, name)
for name in ("fork", "killpg", "pread", "setsid", "sched_getaffinity"):
    vars(os).pop(name, None)
sys.modules["fcntl"] = sys.modules["resource"] = None

from torchmedic.cli.main import main
from torchmedic.core import machine

machine.sys = type("sys", (), {"platform": "win32"})
main()
"""


def run(*words):
    command = [sys.executable, "-c", AS_ON_WINDOWS, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("words", [["scan", "w.npy"], ["report", DATA / "format1-scan.json"]])
def test_a_command_that_starts_no_worker_works(words):
    np.save("w.npy", np.ones(2))
    done = run(*words)
    assert done.returncode == 0 and "float tensor" in done.stdout, done.stderr


@pytest.mark.parametrize(
    "words",
    [
        ["doctor", "demo"],
        ["check", "demo"],
        ["bench", "demo"],
        ["env"],
        ["run", DATA / "recipe-1.toml", "--", "python"],
    ],
)
def test_any_other_says_that_it_cannot(words):
    done = run(*words)
    assert done.returncode == 2 and "needs Linux or macOS" in done.stderr, done.stderr
