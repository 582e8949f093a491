import signal
import subprocess
import sys

import pytest

# A shell starts a background job with SIGINT ignored, and every child would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    """Commands write recipes into the current folder."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli():
    """Run the real command line."""

    def run(*words, **options):
        command = [sys.executable, "-m", "torchmedic", *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, **options)

    return run
