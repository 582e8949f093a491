"""The variables that get a module of `capture` into a command's Python processes."""

import os
from collections.abc import Mapping
from pathlib import Path

# The folder of our sitecustomize.py, which reads the three variables below.
_STARTUP = str(Path(__file__).resolve().parents[1] / "capture" / "startup")
_TASK, _ARGUMENT, _PROBLEMS = "TORCHMEDIC_TASK", "TORCHMEDIC_ARGUMENT", "TORCHMEDIC_PROBLEMS"


def with_task(
    base: Mapping[str, str], task: str, argument: str, problems: Path | None = None
) -> dict[str, str]:
    """`base`, changed so that each Python calls `torchmedic.capture.TASK.start(argument)` first.

    A Python that cannot do so adds a line to the file `problems`, or else says so on stderr.
    """
    environment = without_task(base)
    others = [environment["PYTHONPATH"]] if environment.get("PYTHONPATH") else []
    environment["PYTHONPATH"] = os.pathsep.join([_STARTUP, *others])
    environment |= {_TASK: task, _ARGUMENT: argument}
    if problems:
        environment[_PROBLEMS] = str(problems)
    return environment


def without_task(base: Mapping[str, str]) -> dict[str, str]:
    """`base` as it was before `with_task`."""
    environment = {key: base[key] for key in base if key not in (_TASK, _ARGUMENT, _PROBLEMS)}
    folders = environment.get("PYTHONPATH", "").split(os.pathsep)
    if _STARTUP in folders:
        environment["PYTHONPATH"] = os.pathsep.join(f for f in folders if f != _STARTUP)
        if not environment["PYTHONPATH"]:
            del environment["PYTHONPATH"]
    return environment
