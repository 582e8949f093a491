import random
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

# A shell starts a background job with SIGINT ignored, and every child would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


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
