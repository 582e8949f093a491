"""Records a program for `torchmedic doctor -- COMMAND`, in each of its Python processes."""

import importlib
import json
import time
from pathlib import Path

from torchmedic.capture.imports import after_import
from torchmedic.capture.record import effects
from torchmedic.capture.record.log import append
from torchmedic.capture.record.profiler import Profiler
from torchmedic.records.recording import KNOWN_ENTRIES, TIMES_LOG, TimeSpent


def start(folder: str) -> None:
    """Called as the interpreter starts. Importing torch is left to the program."""
    append(Path(folder, TIMES_LOG), TimeSpent(time.monotonic(), {}))  # Python has started.
    profiler = Profiler(Path(folder))
    entries, path = None, Path(folder, KNOWN_ENTRIES)
    if path.exists():
        entries = set(map(tuple, json.loads(path.read_bytes())))
    else:
        profiler.start()
        effects.start()  # Now, to hear the program's first imports.

    def watch_models() -> None:
        recorder = importlib.import_module(f"{__name__}.recorder")
        recorder.Recorder(Path(folder), profiler, entries).start()

    after_import("torch", watch_models)
