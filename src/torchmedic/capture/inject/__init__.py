"""Speeds up a program's models under `torchmedic run`. Only this file may load before torch."""

import atexit
import os
import sys

from torchmedic.capture.import_pause import ImportPause
from torchmedic.capture.imports import after_import
from torchmedic.core.bootstrap import MATCHES, is_off, say, standard_library_first


def start(argument: str) -> None:
    if is_off():
        return
    # What is registered first runs last.
    if not atexit._ncallbacks():
        atexit.register(_exit_quickly)
    after_import("torch", lambda: _start_in_torch(argument))
    sys.meta_path.insert(0, ImportPause())
    if os.environ.get(MATCHES):
        atexit.register(_conclude, *os.environ[MATCHES].split(":", 1))


def _start_in_torch(argument: str) -> None:
    """It runs within the program's `import torch`, which must succeed whatever happens here."""
    try:
        _watch_models(argument)
    except Exception as error:
        say(f"cannot start ({type(error).__name__}: {error}); the program runs as written")


def _watch_models(argument: str) -> None:
    with standard_library_first():
        from torchmedic.core import matches

        try:
            from torchmedic.capture.inject.matching import watch_for
            from torchmedic.records.run_options import RunOptions

            watch_for(RunOptions.decode(argument))
        except Exception:
            matches.note(matches.WATCHING, matched=False)
            raise
        matches.note(matches.WATCHING)


def _conclude(command_pid: str, notes: str) -> None:
    # Children come here too, and end before the command does.
    if os.getpid() == int(command_pid):
        with standard_library_first():
            from pathlib import Path

            from torchmedic.core import matches

            matches.conclude(Path(notes))


def _exit_quickly() -> None:
    if "torch" in sys.modules:
        try:
            with standard_library_first():
                from torchmedic.capture.quick_exit import skip_idle_collections
            skip_idle_collections()
        except Exception:
            pass  # An object that cannot be judged, such as a detached file: Python exits as ever.
