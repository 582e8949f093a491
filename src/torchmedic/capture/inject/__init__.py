"""Rewrites a program's models under `torchmedic run`. Only this file may load before torch."""

import atexit
import json
import os
from pathlib import Path

from torchmedic.capture.imports import after_import
from torchmedic.core import matches


def start(argument: str) -> None:
    task = json.loads(argument)

    def watch_models() -> None:
        from torchmedic.capture.inject.matching import watch_for

        watch_for(Path(task["recipe"]))

    def conclude() -> None:
        # Forked children inherit this function, and end before the command does.
        if os.getpid() == task["pid"] and notes:
            matches.conclude(Path(notes), task["recipe"], task["tables"])

    notes = os.environ.get(matches.VARIABLE)
    after_import("torch", watch_models)
    atexit.register(conclude)
