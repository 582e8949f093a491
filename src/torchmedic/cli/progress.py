"""Progress on standard error: one live line on a terminal, and one line a stage when piped."""

import logging
import math
import os
import select
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from torchmedic.engine.session import Progress, listener
from torchmedic.report.terminal import printable

_CLEAR_LINE = "\r\x1b[K"

# The report follows the answer, and must not wait for someone who has walked away.
_ANSWER_SECONDS = 30


class _Asking(Progress):
    def confirm(self, question: str) -> bool:
        import termios  # Windows has none, and runs no command that asks.

        # A job in the background would be stopped for reading from its terminal.
        if not (os.isatty(0) and sys.stderr.isatty() and _is_in_foreground()):
            return False
        termios.tcflush(0, termios.TCIFLUSH)  # What was typed earlier answers nothing.
        prompt = f"{printable(question)} [y/N, no after {_ANSWER_SECONDS} s] "
        print(_CLEAR_LINE + prompt, end="", file=sys.stderr, flush=True)
        try:
            answered = select.select([0], [], [], _ANSWER_SECONDS)[0]
        except KeyboardInterrupt:
            answered = []
        if not answered:
            print(file=sys.stderr)
            return False
        return sys.stdin.readline().strip().lower() in ("y", "yes")


def _is_in_foreground() -> bool:
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:  # It is not this process's controlling terminal, and so cannot stop it.
        return True


class _Lines(_Asking):
    def stage(self, text: str) -> None:
        print(printable(text), file=sys.stderr, flush=True)

    announce = stage


class _Log(_Asking, logging.Handler):
    """Under --verbose, stages go between the decisions, each with its time."""

    def stage(self, text: str) -> None:
        logging.getLogger(__name__).info(text)

    announce = stage

    def emit(self, record: logging.LogRecord) -> None:
        line = f"{record.relativeCreated / 1000:6.1f} s  {printable(record.getMessage())}"
        print(line, file=sys.stderr, flush=True)


class _Live(_Asking):
    """Drawn from the waiting loop. A spinner's own thread would compete with timed workers."""

    def __init__(self) -> None:
        self._text, self._drawn = "", 0.0

    def stage(self, text: str) -> None:
        self._text, self._drawn = " ".join(printable(text).split()), 0.0

    def announce(self, text: str) -> None:
        print(_CLEAR_LINE + printable(text), file=sys.stderr, flush=True)

    def tick(self, seconds_left: float) -> None:
        if time.monotonic() - self._drawn < 1:
            return
        self._drawn = time.monotonic()
        left = ""
        if math.isfinite(seconds_left):
            minutes, seconds = divmod(max(0, round(seconds_left)), 60)
            left = f"[{minutes}:{seconds:02} left] "
        line = (left + self._text)[: shutil.get_terminal_size().columns - 1]
        print(_CLEAR_LINE + line, end="", file=sys.stderr, flush=True)


@contextmanager
def progress(verbose: bool = False) -> Iterator[None]:
    live = sys.stderr.isatty() and not verbose
    shown = _Log() if verbose else _Live() if live else _Lines()
    if isinstance(shown, _Log):
        logging.getLogger("torchmedic").addHandler(shown)
        logging.getLogger("torchmedic").setLevel(logging.INFO)
    token = listener.set(shown)
    try:
        yield
    finally:
        listener.reset(token)
        if live:
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
