"""Records a program for `torchmedic doctor -- COMMAND`, in each of its Python processes."""

import importlib
import time
from pathlib import Path

from torchmedic.capture.imports import after_import
from torchmedic.capture.record.log import append
from torchmedic.capture.record.profiler import Profiler
from torchmedic.core.recording import NO_SAMPLES, TIMES_LOG, TimeSpent


def start(folder: str) -> None:
    """Called as the interpreter starts. Importing torch is left to the program."""
    append(Path(folder, TIMES_LOG), TimeSpent(time.monotonic(), {}))  # Python has started.
    profiler = Profiler(Path(folder))
    with_samples = not Path(folder, NO_SAMPLES).exists()
    if with_samples:
        profiler.start()

    def watch_models() -> None:
        recorder = importlib.import_module(f"{__name__}.recorder")
        recorder.Recorder(Path(folder), profiler, with_samples).start()

    after_import("torch", watch_models)
