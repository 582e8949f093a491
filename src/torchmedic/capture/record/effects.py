"""Notices a call that reaches outside the process, and so must not be run a second time.

Python's audit events tell of files, sockets and processes. The kernel's count of a thread's writes
also tells of those that an extension makes, as for `torch.save` or a database.
"""

import io
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from sys import setprofile
from traceback import walk_stack
from types import FrameType
from typing import Any

from torchmedic.capture.record.log import append
from torchmedic.capture.record.sources import IMPORT_SYSTEM, is_users
from torchmedic.core.confinement import UNCONFINED_VARIABLE, count_writes, open_write_count

IS_UNCONFINED = UNCONFINED_VARIABLE in os.environ
# Audit events, by the start of their names.
_OUTSIDE = (
    *("socket.connect", "socket.bind", "socket.send"),
    *("subprocess.", "shutil.", "sqlite3.", "builtins.input"),
    *(f"os.{name}" for name in ("system", "exec", "fork", "posix_spawn", "kill", "truncate")),
    *(f"os.{name}" for name in ("remove", "rename", "mkdir", "rmdir", "link", "symlink")),
    *(f"os.{name}" for name in ("chmod", "chown", "utime")),
    # What another thread writes is not counted.
    *(["_thread.start_"] if IS_UNCONFINED else []),
)
# Compiled code would compile the profile function too.
_COMPILED_CODE = f"_dynamo{os.sep}eval_frame.py"


@dataclass
class Effects:
    # The user's line at which the call first reached outside.
    line: str | None = None
    # A file that it read may be gone or changed in a replay.
    read_a_file: bool = False


class _Thread(threading.local):
    # Of each watched call that this thread is in.
    calls: tuple[Effects, ...] = ()
    # While it is watched closely: the file that counts its writes, and the last count.
    counter: int | None = None
    writes = 0


_thread = _Thread()
# The user's lines that reached outside as their module was imported.
lines_in_imports: set[str] = set()


def start() -> None:
    sys.addaudithook(_hear)


def forbid() -> None:
    """For a worker that the kernel cannot confine, in case a replay takes another branch."""

    def refuse(event: str, arguments: tuple[Any, ...]) -> None:
        if _reaches_outside(event, arguments) and _users_line(sys._getframe()):
            raise PermissionError("a replay may not reach outside its process")

    sys.addaudithook(refuse)


@contextmanager
def watching(closely: bool) -> Iterator[Effects]:
    """Watching `closely` finds more than the audit events, and slows the call's Python."""
    found, counter = Effects(), open_write_count() if closely else None
    try:
        with _state((*_thread.calls, found), counter):
            yield found
    finally:
        if counter is not None:
            with suppress(OSError):
                os.close(counter)


@contextmanager
def unwatched() -> Iterator[None]:
    with _state((), None):
        yield


@contextmanager
def _state(calls: tuple[Effects, ...], counter: int | None) -> Iterator[None]:
    before = _thread.calls, _thread.counter
    _switch(calls, counter)
    try:
        yield
    finally:
        _switch(*before)


def _switch(calls: tuple[Effects, ...], counter: int | None) -> None:
    _look_for_writes(sys._getframe())
    _thread.calls, _thread.counter = calls, counter
    _thread.writes = count_writes(counter)
    if sys.getprofile() in (None, _follow):  # The program's own profiler stays.
        setprofile(None if counter is None else _follow)


def _users_line(frame: FrameType | None) -> str | None:
    """None within the import of a library, which may do anything, and does it once."""
    for caller, number in walk_stack(frame):
        if caller.f_code.co_filename.startswith(IMPORT_SYSTEM):
            return None
        if is_users(caller.f_code.co_filename):
            return f"{Path(caller.f_code.co_filename).name}:{number}"
    return ""


def _note(frame: FrameType) -> None:
    if frame.f_code is append.__code__ or (line := _users_line(frame)) is None:
        return
    for found in _thread.calls:
        found.line = found.line or line or "a line of a library"
    if line and any(f.f_code.co_filename.startswith(IMPORT_SYSTEM) for f, _ in walk_stack(frame)):
        lines_in_imports.add(line)


def _reaches_outside(event: str, arguments: tuple[Any, ...]) -> bool:
    if event == "open":
        return bool(arguments[2] & (os.O_WRONLY | os.O_RDWR)) and arguments[0] != os.devnull
    return event.startswith(_OUTSIDE)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if _reaches_outside(event, arguments):
        _note(sys._getframe().f_back or sys._getframe())
    elif event == "open" and _thread.calls:
        name = str(arguments[0])
        is_data = is_users(name) and not name.endswith(".py")
        if is_data and not name.startswith(("/proc", "/sys")) and _users_line(sys._getframe()):
            for found in _thread.calls:
                found.read_a_file = True


def _look_for_writes(frame: FrameType) -> None:
    before, _thread.writes = _thread.writes, count_writes(_thread.counter)
    if _thread.writes > before:
        _note(frame)


def _follow(frame: FrameType, event: str, function: Any) -> None:
    """The profile function. What it raises would reach the program."""
    try:
        _examine(frame, event, function)
    except Exception:
        setprofile(None)


def _examine(frame: FrameType, event: str, function: Any) -> None:
    """Find the line of a write, and leave out prints and imports."""
    file = frame.f_code.co_filename
    if event.startswith("c_"):
        owner = getattr(function, "__self__", None)
        descriptor = _descriptor(owner) if function.__name__.startswith(("write", "flush")) else 0
        is_excused = function is print or descriptor in (1, 2)
        # A socket, a database or a file's buffer may take data with no write that is counted.
        if not is_excused and (descriptor or _is_connection(type(owner))):
            _note(frame)
    else:
        is_excused = file.startswith(IMPORT_SYSTEM)
    if is_excused and not event.endswith("call"):
        _thread.writes = count_writes(_thread.counter)
    elif is_excused or is_users(file):
        _look_for_writes(frame)
    elif event == "return" and frame.f_back and is_users(frame.f_back.f_code.co_filename):
        _look_for_writes(frame.f_back)
    elif file.endswith(_COMPILED_CODE):
        setprofile(None)


def _descriptor(owner: object) -> int:
    """0 for anything but an open file."""
    with suppress(OSError, ValueError):
        return owner.fileno() if isinstance(owner, io.IOBase) else 0
    return 0


def _is_connection(kind: type) -> bool:
    return hasattr(kind, "sendall") or hasattr(kind, "executemany")
