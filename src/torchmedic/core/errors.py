"""The errors that torchmedic raises on purpose."""

import difflib
from collections.abc import Iterable
from typing import Any


class TorchmedicError(Exception):
    """Something that the user can mend: what is wrong, and what to do next.

    `trace` holds the frames of the user's own code, where that raised.
    """

    # The `Run` that the command had measured before it failed, if anything.
    run: Any = None
    exit_status = 2

    def __init__(self, message: str, hint: str | None = None, trace: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.trace = trace

    def __str__(self) -> str:
        return f"{self.message}\nhint: {self.hint}" if self.hint else self.message


class Unavailable(TorchmedicError):
    """A setting that cannot take effect here. A trial that meets it is skipped."""

    knob: str | None = None


class CommandFailed(TorchmedicError):
    """The user's own command failed, and torchmedic exits with that command's status."""

    def __init__(self, message: str, hint: str | None, exit_status: int) -> None:
        super().__init__(message, hint)
        self.exit_status = exit_status


def unknown(what: str, value: object, choices: Iterable[str]) -> TorchmedicError:
    """The error for a name that is not among `choices`, with the nearest one suggested."""
    names = list(choices)
    near = difflib.get_close_matches(str(value).lower(), names, n=1)
    hints = [f"did you mean {near[0]!r}?"] if near else []
    if 0 < len(names) <= 40:
        hints.append(f"choose from {', '.join(names)}")
    return TorchmedicError(f"unknown {what} {value!r}", " ".join(hints) or None)
