"""A worker's heap peak as Valgrind Massif sees it, its imports included."""

import re
import shlex
import shutil
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchmedic.core.errors import TorchmedicError
from torchmedic.engine.processes.process import Failure
from torchmedic.engine.session import Session
from torchmedic.records.protocol import Request
from torchmedic.records.run import Knobs


def require_valgrind() -> str:
    if path := shutil.which("valgrind"):
        return path
    raise TorchmedicError("--massif needs valgrind, which is not on the PATH", "install valgrind")


def read_peak(text: str) -> int | None:
    """The most bytes asked for in any snapshot, without the allocator's own overhead."""
    return max(map(int, re.findall(r"^mem_heap_B=(\d+)", text, re.MULTILINE)), default=None)


def peak(session: Session, knobs: Knobs, calls: Sequence[Request[Any]], folder: Path) -> int:
    """Of a fresh worker that answers `calls`."""
    script, output = folder / "massif", folder / "massif.out"
    output.unlink(missing_ok=True)
    python = str(knobs.get("python", sys.executable))
    options = ["--tool=massif", "--depth=1", "--peak-inaccuracy=0.1", f"--massif-out-file={output}"]
    script.write_text(
        f'#!/bin/sh\nexec {shlex.join([require_valgrind(), *options, python])} "$@"\n'
    )
    script.chmod(0o700)
    with session.worker(knobs | {"python": str(script)}, fresh=True) as process:
        for request in calls:
            session.call(process, request)
        # Massif writes its file only if the worker ends by itself.
        process.channel.connection.shutdown(socket.SHUT_WR)
        with suppress(Failure):
            process.receive(session.patience)
    found = read_peak(output.read_text(errors="replace")) if output.exists() else None
    if found is None:
        raise Failure("failed", "Massif wrote no snapshot")
    return found
