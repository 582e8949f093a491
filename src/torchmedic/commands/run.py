"""`torchmedic run`: checks what was asked for, and becomes the user's command."""

import os
import signal
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import psutil

from torchmedic.catalog.knobs import environment, get_knob
from torchmedic.catalog.recipe import load_recipe
from torchmedic.commands.launch import become, run_environment
from torchmedic.commands.loss import parse_loss
from torchmedic.core import matches
from torchmedic.core.bootstrap import MATCHES, is_off, say
from torchmedic.core.errors import TorchmedicError
from torchmedic.core.machine import require_posix
from torchmedic.records.recipe import FIRST_FORMAT_WITH_DEFAULTS
from torchmedic.records.run_options import RunOptions, Verbosity
from torchmedic.records.scores import DEFAULT_TOLERANCE

_POLL_SECONDS = 0.05
# A read-only container usually has the second. `tempfile` would turn to the user's own folder.
_TEMPORARY_FOLDERS = ("/tmp", "/dev/shm")


def run(
    words: list[str],
    path: Path | None,
    quantize: str | None,
    metric: str | None,
    min_score: float | None,
    quiet: bool,
    verbose: bool,
) -> NoReturn:
    require_posix("torchmedic run")
    variables, notes = dict(os.environ), None
    # The switch must also work where the recipe is what has gone wrong.
    if not is_off():
        options = _options(quantize, metric, min_score, quiet, verbose)
        if path:
            options = replace(options, recipe=load_recipe(path), recipe_path=path.resolve())
        defaults = not options.recipe or options.recipe.format >= FIRST_FORMAT_WITH_DEFAULTS
        variables = run_environment(options.encode(), defaults)
        if options.recipe:
            variables |= environment(options.recipe.variant.knobs, os.environ)
            notes = _watch_matches(str(options.recipe_path), list(options.recipe.models))
        variables[MATCHES] = f"{os.getpid()}:{notes}" if notes else ""
    reason = become(words, variables)
    if notes:
        notes.unlink(missing_ok=True)
    raise TorchmedicError(
        f"cannot run {words[0]!r}: {reason}", "write it like: torchmedic run -- python serve.py"
    )


def _options(
    quantize: str | None, metric: str | None, min_score: float | None, quiet: bool, verbose: bool
) -> RunOptions:
    if quiet and verbose:
        raise TorchmedicError("--quiet and --verbose contradict each other", "give one of them")
    verbosity: Verbosity = "quiet" if quiet else "verbose" if verbose else "normal"
    precision = "off" if quantize is None else str(get_knob("quantize").parse(quantize))
    if precision == "off":
        if metric is not None or min_score is not None:
            raise TorchmedicError(
                "--metric and --min-score judge what --quantize loses, and there is no --quantize",
                "add --quantize int8, or leave them out",
            )
        return RunOptions(verbosity=verbosity)
    least = parse_loss(DEFAULT_TOLERANCE, metric, min_score)
    if least is None:
        return RunOptions(quantize=precision, verbosity=verbosity)
    source, _, function = least.metric.rpartition(":")
    # The program may change its folder.
    metric = f"{Path(source).resolve()}:{function}" if source.endswith(".py") else least.metric
    return RunOptions(quantize=precision, metric=metric, min_score=min_score, verbosity=verbosity)


def _watch_matches(recipe: str, tables: list[str]) -> Path | None:
    """The file in which the command's processes note the tables that matched."""
    if not tables:
        return None
    for folder in filter(None, [os.environ.get("TMPDIR"), *_TEMPORARY_FOLDERS]):
        with suppress(OSError):
            descriptor, name = tempfile.mkstemp(prefix="torchmedic-run-", dir=folder)
            os.close(descriptor)
            notes = Path(name)
            try:
                matches.begin(notes, recipe, tables)
            except OSError:
                notes.unlink()
                raise
            # Without a watcher, a command that is a Python still concludes as it exits.
            with suppress(OSError):
                _start_watcher(notes)
            return notes
    say("no temporary folder is writable, so a table that matches no model will not be named")
    return None


def _start_watcher(notes: Path) -> None:
    """A process that concludes for a command which cannot: a shell script, or one that is killed.

    It ends once every table has matched. It is forked twice, so that the command has no child
    that it did not start.
    """
    command_pid = os.getpid()
    if child := os.fork():
        os.waitpid(child, 0)
        # An orphan comes back to PID 1, and to a subreaper. Its process group is the child's.
        with suppress(ChildProcessError):
            os.waitpid(-child, os.WNOHANG)
            os.killpg(child, signal.SIGKILL)
            os.waitpid(-child, 0)
        return
    try:
        os.setsid()  # Ctrl-C is for the command.
        command = psutil.Process(command_pid)
        if not os.fork():
            # It keeps only stderr, so that no pipe or socket of the command's stays open.
            os.closerange(0, 2)
            os.closerange(3, os.sysconf("SC_OPEN_MAX"))
            while _is_alive(command) and not matches.all_matched(notes):
                time.sleep(_POLL_SECONDS)
            matches.conclude(notes)
    finally:
        os._exit(0)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
