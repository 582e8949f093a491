import math
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

# Idle OpenMP threads spin, which makes some tests ten times as slow on a busy machine.
# torch reads this on import.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import numpy as np
import pytest
import torch
from ways import watching, way  # noqa: F401

from torchmedic.runtime.context import Context
from torchmedic.runtime.serving.version import Version

# A shell starts a background job with SIGINT ignored, and every child would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The folders and files that `make test` leaves to `make test-all`.
SLOW = (
    # They start programs, workers or a browser.
    "capture",
    "cli/test_cli.py",
    "commands",
    "core/test_malloc.py",
    "engine/cluster",
    "engine/processes",
    "engine/test_diagnosis.py",
    "report/test_report.py",
    "test_released_files.py",
    # They check or profile models as the doctor's workers do.
    "engine/test_causes.py",
    "engine/verify",
    "worker/profile",
    # They build real architectures, export them, or compile C.
    "kernels/native/test_microkernels.py",
    "kernels/native/test_native_safety.py",
    "runtime/test_architectures.py",
    "runtime/test_generation_families.py",
    "runtime/test_generate.py",
    "runtime/test_generation_loop.py",
    "runtime/test_runtimes.py",
    "worker/load/test_entry_methods.py",
    "worker/load/test_hub_code.py",
    "worker/load/test_samples.py",
    "worker/load/test_targets.py",
)


def pytest_itemcollected(item):
    if any(item.path.is_relative_to(Path(__file__).parent / path) for path in SLOW):
        item.add_marker("slow")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    """Commands write recipes into the current folder."""
    monkeypatch.chdir(tmp_path)


def seed_all():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


seed_all()  # For what is drawn as the tests are collected, or by a fixture that they share.


@pytest.fixture(autouse=True)
def seeded():
    """A test draws the same numbers on every run, whichever tests came before it."""
    seed_all()


@pytest.fixture
def cli():
    """Run the real command line."""

    def run(*words, **options):
        command = [sys.executable, "-m", "torchmedic", *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, **options)

    return run


@pytest.fixture(autouse=True)
def faults(monkeypatch):
    """A fault of torchmedic's would hide behind the fall-back. A test that expects one pops it."""
    found, fail = [], Context.fail

    def noting(context, error):
        reason = fail(context, error)
        found.append(context.fault)
        return reason

    monkeypatch.setattr(Context, "fail", noting)
    yield found
    assert not found, str(found[0])


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    """On a busy machine a graph may seem slow, and would be dropped."""
    monkeypatch.setattr(Version, "is_too_slow", lambda *_: False)
    monkeypatch.setattr("torchmedic.runtime.serving.kinds._NEGLIGIBLE_SECONDS", math.inf)
