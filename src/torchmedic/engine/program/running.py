"""Runs the user's command under the recorder, with its own input, output and terminal."""

import json
import math
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import psutil

from torchmedic.core.bootstrap import with_task
from torchmedic.core.confinement import unconfined_environment
from torchmedic.core.errors import CommandFailed, TorchmedicError
from torchmedic.core.machine import require_posix
from torchmedic.core.units import format_duration
from torchmedic.engine.program import reading
from torchmedic.engine.program.command import program_name
from torchmedic.engine.session import Session
from torchmedic.records.recording import CALLS_LOG, KNOWN_ENTRIES, LIMIT_VARIABLE, Recording

_POLL = 0.05
# When to say how a program that does not end is stopped.
_REMINDER = 45.0
# A program that has called no model by then is stopped, unless a flag sets another limit.
_FIRST_CALL = 600.0
# After Ctrl-C, which the program got too, and then after SIGTERM: the time to end by itself.
_AFTER_INTERRUPT, _AFTER_TERMINATE = 2.0, 10.0
_PROBLEMS = "problems"
# Of the run's room on the disk. The rest is for the references.
_RECORDING_SHARE = 0.8
# The exit statuses that a shell gives.
_NOT_RUNNABLE, _NOT_FOUND, _SIGNALLED = 126, 127, 128
_STOPS = (signal.SIGINT, signal.SIGTERM)


def record(
    session: Session,
    words: Sequence[str],
    like: Recording | None = None,
    stdout: IO[bytes] | None = None,
    stderr: IO[bytes] | None = None,
) -> Recording:
    """Run the command once. The recording is in the session's folder, and goes with it.

    A rerun names the first recording in `like`. Its calls are only noted, for comparison.
    """
    require_posix("recording a command")
    name, folder = program_name(words), Path(tempfile.mkdtemp(dir=session.folder))
    if like:
        (folder / KNOWN_ENTRIES).write_text(json.dumps(_entries(like)), encoding="ascii")
    else:
        session.progress.announce(f"recording {name}")
    environment = with_task(os.environ, "record", str(folder), folder / _PROBLEMS)
    environment |= unconfined_environment()
    environment[LIMIT_VARIABLE] = str(int(_RECORDING_SHARE * session.disk_room()))
    with _stop_requests() as requests:
        start = time.monotonic()
        process = _launch(words, environment, stdout, stderr)
        try:
            stopped = _wait(session, process, folder, requests)
            seconds = time.monotonic() - start
        finally:
            _end(process, patiently=signal.SIGINT in requests)
    if process.returncode and not stopped:
        raise _failed(name, process.returncode, folder)
    models, times, steps, events = reading.read(folder)
    if not models:
        raise _no_model(name, folder, stopped)
    recording = Recording(name, start, seconds, bool(stopped), models, times, steps, events)
    recording.outside = reading.outside(folder)
    return recording


def _entries(recording: Recording) -> list[list[str]]:
    entries = []
    for model in recording.models:
        for method, count in Counter(call.method for call in model.calls).items():
            entries.append([model.class_name, method])
            calls = [call for call in model.calls if call.method == method]
            if all(any(way_in.covers(call) for way_in in recording.outside) for call in calls):
                entries.append([model.structure, method, str(count)])
    return entries


def _launch(
    words: Sequence[str],
    environment: Mapping[str, str],
    stdout: IO[bytes] | None,
    stderr: IO[bytes] | None,
) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(words, env=environment, stdout=stdout, stderr=stderr)
    except (OSError, ValueError) as error:
        hint = "write it like: -- python predict.py"
        if words[0].endswith(".py"):
            hint = f"name the interpreter too: -- python {words[0]}"
        status = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE
        cause = getattr(error, "strerror", error)
        raise CommandFailed(f"cannot run {words[0]!r}: {cause}", hint, status) from None


@contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """While the command runs, Ctrl-C and SIGTERM end the recording, and we go on with it."""
    requests: list[int] = []
    before = {}
    if threading.current_thread() is threading.main_thread():
        for name in _STOPS:
            before[name] = signal.signal(name, lambda number, frame: requests.append(number))
    try:
        yield requests
    finally:
        for name, handler in before.items():
            signal.signal(name, handler)


def _wait(
    session: Session, process: subprocess.Popen[bytes], folder: Path, requests: list[int]
) -> str | None:
    """When the command has to be stopped, as the end of a sentence. None if it ended by itself."""
    settings, start, reminded = session.settings, time.time(), False
    while True:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_POLL)
        elapsed, log = time.time() - start, folder / CALLS_LOG
        # The signal may also have gone to the command alone.
        if requests or any(process.returncode in (-name, _SIGNALLED + name) for name in _STOPS):
            session.progress.announce("the recording has ended; another Ctrl-C ends torchmedic")
            return "before it was interrupted"
        if process.returncode is not None:
            return None
        if elapsed > (settings.record_for or math.inf):
            return f"in the {format_duration(elapsed)} of --record-for"
        if not settings.record_for and elapsed > (settings.budget or math.inf):
            session.progress.announce(
                "stopping the command, which has run for as long as --budget; --record-for TIME "
                "gives it longer"
            )
            return f"in the {format_duration(elapsed)} of --budget, and did not end"
        silent = time.time() - log.stat().st_mtime if log.exists() else elapsed
        limit = math.inf if log.exists() or settings.record_for else _FIRST_CALL
        if silent > (settings.timeout if settings.timeout_given else limit):
            session.progress.announce(
                f"stopping the command, which has called no model for {format_duration(silent)}"
            )
            return f"in {format_duration(elapsed)}, and did not end"
        if elapsed > _REMINDER and not (reminded or settings.record_for):
            reminded = True
            session.progress.announce(
                f"still recording{'' if log.exists() else ', and no model has been called yet'}. "
                "If the command does not end by itself, Ctrl-C or --record-for TIME ends the "
                "recording, and torchmedic goes on."
            )


def _end(process: subprocess.Popen[bytes], patiently: bool) -> None:
    """End the command and what it has started, and give each the chance to clean up."""
    if process.poll() is not None:
        return
    family = []
    with suppress(psutil.Error):
        family = psutil.Process(process.pid).children(recursive=True)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_AFTER_INTERRUPT if patiently else 0)
    # A server ends its own workers, and would replace one that ended first.
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_AFTER_TERMINATE)
    process.kill()
    process.wait()
    for member in family:
        with suppress(psutil.Error):
            member.terminate()
    for member in psutil.wait_procs(family, _AFTER_INTERRUPT)[1]:
        with suppress(psutil.Error):
            member.kill()


def _problem(folder: Path) -> str | None:
    """Why one of the command's Pythons could not start the recorder."""
    path = folder / _PROBLEMS
    return path.read_text("utf-8").partition("\n")[0] if path.exists() else None


def _failed(name: str, code: int, folder: Path) -> TorchmedicError:
    how = f"failed with exit status {code}"
    if code < 0:
        how = f"was ended by signal {-code} ({signal.strsignal(-code)})"
    hint = "mend it first; if it works without torchmedic, that is a bug in torchmedic"
    status = code if code > 0 else _SIGNALLED - code
    return CommandFailed(f"{name} {how}, so nothing was measured", _problem(folder) or hint, status)


def _no_model(name: str, folder: Path, stopped: str | None) -> TorchmedicError:
    if problem := _problem(folder):
        cause, _, advice = problem.partition("; ")
        return TorchmedicError(f"{name} cannot be recorded: {cause}", advice or None)
    if not reading.ran_python(folder):
        return TorchmedicError(
            f"{name} started no Python that could be recorded",
            "give a command that runs Python on this machine, without -I, -E or -S, and leaves "
            "PYTHONPATH to it, such as: -- python predict.py",
        )
    if stopped:
        return TorchmedicError(
            f"{name} called no PyTorch model {stopped}",
            "send a server some requests while it is recorded; --record-for TIME sets how long",
        )
    return TorchmedicError(
        f"{name} ended without calling a PyTorch model",
        "it must call an nn.Module that has weights, outside a function under torch.compile",
    )
