"""Gets a module of `capture` into a command's Python processes.

Each of them imports this file as it starts, so it imports only what Python has loaded by then.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from pathlib import Path
    from types import ModuleType

# The folder of our sitecustomize.py, which reads the three variables below.
_STARTUP = os.path.realpath(f"{__file__}/../../capture/startup")
_TASKS, _ARGUMENT, _PROBLEMS = "TORCHMEDIC_TASKS", "TORCHMEDIC_TASK_{}", "TORCHMEDIC_PROBLEMS"
# For `core/matches.py`: the command's process id, a colon, and the file.
MATCHES = "TORCHMEDIC_MATCHES"
# With varying shapes, oneDNN's cached kernels pin the heap, since glibc hands them the scraps that
# aligning a tensor leaves. With a smaller cache of such scraps they merge again. Smaller caches in
# oneDNN cure it too, but make a model with many small layers twice as slow.
RUN_VARIABLES = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=2"}


def is_off() -> bool:
    return os.environ.get("TORCHMEDIC", "").strip().lower() in ("off", "0", "false", "no")


def with_task(
    base: "Mapping[str, str]", task: str, argument: str, problems: "Path | None" = None
) -> dict[str, str]:
    """`base`, changed so that each Python calls `torchmedic.capture.TASK.start(argument)` first.

    Tasks that `base` has already start after it: a rerun records what `run` delivers.
    A Python that cannot start them adds a line to the file `problems`, or else says so on stderr.
    """
    environment = dict(base)
    folders = base["PYTHONPATH"].split(os.pathsep) if base.get("PYTHONPATH") else []
    others = [folder for folder in folders if folder != _STARTUP]
    environment["PYTHONPATH"] = os.pathsep.join([_STARTUP, *others])
    environment[_TASKS] = " ".join(dict.fromkeys([task, *base.get(_TASKS, "").split()]))
    environment[_ARGUMENT.format(task)] = argument
    if problems:
        environment[_PROBLEMS] = str(problems)
    return environment


def say(message: str) -> None:
    """A line on stderr. Unlike a Python warning it never raises, even where stderr is closed."""
    try:
        sys.stderr.write(f"torchmedic: {message}\n")
        sys.stderr.flush()
    except (AttributeError, OSError, ValueError):
        pass


class standard_library_first:
    """Within it, `import html` is Python's own, even where the user has an html.py.

    Before it and after it, the program's imports find what they would find without torchmedic.
    """

    def __enter__(self) -> None:
        library = os.path.dirname(os.__file__)  # noqa: PTH120
        ahead = sys.path[: sys.path.index(library)] if library in sys.path else []
        self._shadowed = {
            name
            for folder in ahead
            for name in _standard_names_in(folder)
            if not str(getattr(sys.modules.get(name), "__file__", "")).startswith(library)
        }
        self._path, self._theirs = sys.path, self._take_shadowed()
        if self._shadowed:
            sys.path = sys.path[len(ahead) :] + ahead

    def __exit__(self, *error: object) -> None:
        self._take_shadowed()
        sys.modules.update(self._theirs)
        sys.path = self._path

    def _take_shadowed(self) -> "dict[str, ModuleType]":
        names = [name for name in list(sys.modules) if name.partition(".")[0] in self._shadowed]
        return {name: sys.modules.pop(name) for name in names}


def _standard_names_in(folder: str) -> set[str]:
    """A folder with no __init__.py shadows nothing, and nothing shadows a built-in module."""
    try:
        entries = os.listdir(folder or ".")  # noqa: PTH208
    except OSError:
        return set()
    return {
        name
        for entry in entries
        if (name := entry.removesuffix(".py")) in sys.stdlib_module_names
        if entry != name or os.access(f"{folder or '.'}/{name}/__init__.py", os.F_OK)
    }.difference(sys.builtin_module_names)
