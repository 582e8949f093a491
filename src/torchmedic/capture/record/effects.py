"""Notices a method that reaches outside the process, and so must not be run a second time."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack
from typing import Any

from torchmedic.capture.record.sources import IMPORT_SYSTEM, is_users

# Audit events, by the start of their names.
_OUTSIDE = (
    "socket.connect",
    "socket.bind",
    "socket.send",
    "subprocess.",
    "shutil.",
    "sqlite3.",
    "builtins.input",
    *(f"os.{name}" for name in ("system", "exec", "fork", "posix_spawn", "kill", "truncate")),
    *(f"os.{name}" for name in ("remove", "rename", "mkdir", "rmdir", "link", "symlink")),
)


class _Thread(threading.local):
    watching = False
    count = 0


_thread = _Thread()


def start() -> None:
    sys.addaudithook(_hear)


def count() -> int:
    """How many effects this thread has had while it was watched."""
    return _thread.count


@contextmanager
def watching(enabled: bool = True) -> Iterator[None]:
    before, _thread.watching = _thread.watching, enabled
    try:
        yield
    finally:
        _thread.watching = before


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if not _thread.watching:
        return
    if event.startswith(_OUTSIDE) or (event == "open" and _is_data_file(*arguments)):
        files = (frame.f_code.co_filename for frame, _ in walk_stack(sys._getframe()))
        innermost = next((f for f in files if f.startswith(IMPORT_SYSTEM) or is_users(f)), "")
        # A library that is imported on first use may do anything, and does it once.
        if not innermost.startswith(IMPORT_SYSTEM):
            _thread.count += 1


def _is_data_file(path: Any, mode: str | None, flags: int) -> bool:
    """A file that is only read counts too, since it may be gone or changed in a replay."""
    if flags & (os.O_WRONLY | os.O_RDWR):
        return True
    name = str(path)
    return is_users(name) and not name.endswith(".py") and not name.startswith(("/proc", "/sys"))
