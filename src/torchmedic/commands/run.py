"""`torchmedic run`: becomes the user's command, with a recipe's settings and rewrites."""

import json
import os
import signal
import tempfile
import time
from pathlib import Path
from typing import NoReturn

import psutil

from torchmedic.catalog.knobs import environment
from torchmedic.catalog.recipe import load_recipe
from torchmedic.core import matches
from torchmedic.core.bootstrap import with_task
from torchmedic.core.errors import TorchmedicError
from torchmedic.core.machine import require_posix

_POLL_SECONDS = 0.05


def run(path: Path, words: list[str]) -> NoReturn:
    """The command takes over this process, so its signals and its exit status are its own."""
    require_posix("torchmedic run")
    recipe = load_recipe(path)
    variables = os.environ | environment(recipe.variant.knobs, os.environ)
    notes = None
    if recipe.models:
        descriptor, name = tempfile.mkstemp(prefix="torchmedic-run-")
        os.close(descriptor)
        notes, tables = Path(name), list(recipe.models)
        whole_path = str(path.resolve())
        task = {"recipe": whole_path, "tables": tables, "pid": os.getpid()}
        variables = with_task(variables, "inject", json.dumps(task)) | {matches.VARIABLE: name}
        _start_watcher(notes, whole_path, tables)
    # Python ignores these two, and an ignored signal would stay so in the command.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(words[0], words, variables)
    except (OSError, ValueError) as error:
        if notes:
            notes.unlink(missing_ok=True)
        raise TorchmedicError(
            f"cannot run {words[0]!r}: {getattr(error, 'strerror', error)}",
            f"write it like: torchmedic run {path} -- python serve.py",
        ) from None


def _start_watcher(notes: Path, recipe: str, tables: list[str]) -> None:
    """A process that concludes for a command which cannot: a shell script, or one that is killed.

    It ends once every table has matched. It is forked twice, so that the command has no child
    that it did not start.
    """
    command = psutil.Process()
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        os.setsid()  # Ctrl-C is for the command.
        if not os.fork():
            # It keeps only stderr, so that no pipe or socket of the command's stays open.
            os.closerange(0, 2)
            os.closerange(3, os.sysconf("SC_OPEN_MAX"))
            while _is_alive(command) and sum(matches.read(notes).values()) < len(tables):
                time.sleep(_POLL_SECONDS)
            matches.conclude(notes, recipe, tables)
    finally:
        os._exit(0)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
