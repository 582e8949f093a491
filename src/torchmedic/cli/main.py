"""The entry point. The time that `run` takes to start is the program's, so it imports little."""

import os
import sys

from torchmedic.core.bootstrap import standard_library_first

_VERBOSITIES = {(): "normal", ("--quiet",): "quiet", ("--verbose",): "verbose"}


def main() -> None:
    words = sys.argv[1:]
    if words[:1] != ["run"]:
        _run_command(words)
        return
    end = words.index("--") if "--" in words else len(words)
    verbosity, command = _VERBOSITIES.get(tuple(words[1:end])), words[end + 1 :]
    # A script's folder may be on the path here too, by PYTHONPATH or `python -m`.
    with standard_library_first():
        if verbosity and command and os.name == "posix":
            from torchmedic.commands.launch import become, run_environment

            # It returns only if the command cannot start, which the long way then explains.
            become(command, run_environment(verbosity))
        _run_command(words)


def _run_command(words: list[str]) -> None:
    from torchmedic.cli.app import run_command

    run_command(words)
