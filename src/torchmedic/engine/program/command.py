"""The words of a command, checked, and the name that reports give it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from typing_extensions import TypeIs

from torchmedic.core.errors import TorchmedicError

Command = list[str] | list[str | os.PathLike[str]] | tuple[str | os.PathLike[str], ...]

_PYTHON = re.compile(r"python[\d.]*t?")
# A module, or an application as a server names it.
_MODULE = re.compile(r"[A-Za-z_][\w.]*")


def is_command(target: object) -> TypeIs[Command]:
    """Any other target is one name."""
    return isinstance(target, list | tuple)


def checked_words(command: Command) -> list[str]:
    if not command or not all(isinstance(word, str | os.PathLike) for word in command):
        raise TorchmedicError(
            "a command is a list of one or more words", 'write it like ["python", "predict.py"]'
        )
    return [os.fspath(word) for word in command]


def program_name(words: Sequence[str]) -> str:
    """The program and its script or module. Other arguments may be the user's data, or secrets."""
    path = Path(words[0])
    # The report prints a command to paste, and an absolute path may hold the user's name.
    program = path.name if path.is_absolute() else words[0]
    if _PYTHON.fullmatch(path.name):
        for word, following in zip(words[1:], [*words[2:], ""], strict=False):
            if word == "-c":
                return f"{program} -c"
            if word == "-m" and _MODULE.fullmatch(following):
                return f"{program} -m {following}"
            if word.endswith(".py"):
                return f"{program} {word}"
    return program
