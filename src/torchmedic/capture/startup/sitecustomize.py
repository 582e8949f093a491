"""Python imports this as it starts, because `core/bootstrap.py` put its folder on PYTHONPATH.

Any Python 3 that the user's command starts runs it, so it needs only the standard library.
"""

import importlib
import importlib.util
import json
import os
import sys

_OLDEST_PYTHON = (3, 11)


def _start_tasks() -> None:
    if sys.version_info < _OLDEST_PYTHON:
        _report(f"{sys.executable} is older than Python 3.11, which torchmedic needs")
    elif importlib.util.find_spec("torchmedic") is None:
        _report(f"torchmedic is not installed for {sys.executable}; install it there with pip")
    else:
        try:
            for task, argument in json.loads(os.environ["TORCHMEDIC_TASKS"]).items():
                importlib.import_module(f"torchmedic.capture.{task}").start(argument)
        except ImportError as error:
            _report(f"the torchmedic of {sys.executable} does not load ({error}); reinstall it")


def _report(problem: str) -> None:
    path = os.environ.get("TORCHMEDIC_PROBLEMS")
    if path and os.access(os.path.dirname(path), os.W_OK):  # noqa: PTH120
        with open(path, "a", encoding="utf-8", errors="backslashreplace") as file:  # noqa: PTH123
            print(problem, file=file)
    elif importlib.util.find_spec("torch"):
        print(f"torchmedic: {problem}", file=sys.stderr)


def _run_hidden_sitecustomize() -> None:
    """Import the sitecustomize that this one stands in front of, if there is one."""
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__) is None:
        sys.modules[__name__] = ours
    else:
        importlib.import_module(__name__)


# Children find this folder through PYTHONPATH. The program itself sees its usual sys.path.
sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]  # noqa: PTH120
try:
    # It goes first, since it may be what puts torch and torchmedic on the path.
    _run_hidden_sitecustomize()
finally:
    if "TORCHMEDIC_TASKS" in os.environ:
        _start_tasks()
