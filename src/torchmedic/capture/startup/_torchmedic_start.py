"""Starts the tasks that `core/bootstrap.py` put into the environment.

sitecustomize.py calls `start`. Where a launcher's own sitecustomize hides that one, this folder
stays on the path, and torch calls `start` as it is imported, by the entry point beside this file.

Any Python 3 that the user's command starts runs it. It imports nothing that Python has not loaded:
that would take time, and the place of a user's module of the same name.
"""

import os
import sys

_OLDEST_PYTHON = (3, 11)

# Children find this folder through PYTHONPATH. The program itself sees its usual sys.path.
sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]  # noqa: PTH120
_tasks = os.environ.get("TORCHMEDIC_TASKS", "").split()


def start() -> None:
    if sys.version_info < _OLDEST_PYTHON:
        _report(f"{sys.executable} is older than Python 3.11, which torchmedic needs")
        return
    try:
        while _tasks:
            task = _tasks.pop(0)
            module = __import__(f"torchmedic.capture.{task}", fromlist=["start"])
            module.start(os.environ[f"TORCHMEDIC_TASK_{task}"])
    except Exception as error:
        if isinstance(error, ImportError) and error.name == "torchmedic":
            _report(f"torchmedic is not installed for {sys.executable}; install it there with pip")
        else:
            _report(f"the torchmedic of {sys.executable} does not load ({error}); reinstall it")


def _report(problem: str) -> None:
    from importlib.util import find_spec

    path = os.environ.get("TORCHMEDIC_PROBLEMS")
    if path and os.access(os.path.dirname(path), os.W_OK):  # noqa: PTH120
        with open(path, "a", encoding="utf-8", errors="backslashreplace") as file:  # noqa: PTH123
            print(problem, file=file)
    elif sys.stderr and find_spec("torch"):
        print(f"torchmedic: {problem}", file=sys.stderr)
