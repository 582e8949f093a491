"""The variables that get a module of `capture` into a command's Python processes."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

# The folder of our sitecustomize.py, which reads the two variables below.
_STARTUP = str(Path(__file__).resolve().parents[1] / "capture" / "startup")
_TASKS, _PROBLEMS = "TORCHMEDIC_TASKS", "TORCHMEDIC_PROBLEMS"


def with_task(
    base: Mapping[str, str], task: str, argument: str, problems: Path | None = None
) -> dict[str, str]:
    """`base`, changed so that each Python calls `torchmedic.capture.TASK.start(argument)` first.

    Tasks that `base` has already start after it: a rerun records what `run` delivers.
    A Python that cannot start them adds a line to the file `problems`, or else says so on stderr.
    """
    environment = dict(base)
    folders = base["PYTHONPATH"].split(os.pathsep) if base.get("PYTHONPATH") else []
    others = [folder for folder in folders if folder != _STARTUP]
    environment["PYTHONPATH"] = os.pathsep.join([_STARTUP, *others])
    earlier = json.loads(base.get(_TASKS, "{}"))
    earlier.pop(task, None)
    environment[_TASKS] = json.dumps({task: argument} | earlier)
    if problems:
        environment[_PROBLEMS] = str(problems)
    return environment
