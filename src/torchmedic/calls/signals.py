"""A signal's handler is the program's own code, though it may run in the middle of ours."""

import signal
import traceback
from types import CodeType
from typing import Any


def handlers() -> set[CodeType]:
    """Those that are written in Python."""
    found = [signal.getsignal(number) for number in range(1, signal.NSIG)]
    functions: list[Any] = [getattr(handler, "func", handler) for handler in found]
    return {function.__code__ for function in functions if hasattr(function, "__code__")}


def raise_if_signalled(error: BaseException) -> None:
    """Call it wherever an error is swallowed: a timeout, say, must reach the program."""
    if not handlers().isdisjoint(f.f_code for f, _ in traceback.walk_tb(error.__traceback__)):
        raise error
