"""A command's files: held against other commands while it runs, and written when it ends."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from torchmedic.catalog.recipe import Recipe, save_recipe
from torchmedic.core.errors import TorchmedicError
from torchmedic.core.extras import require_doctor_extra
from torchmedic.core.files import write_text
from torchmedic.engine.program.cleanup import removed_afterwards
from torchmedic.engine.session import Session
from torchmedic.engine.settings import Settings


@contextmanager
def holding(outputs: dict[str, Path | None]) -> Iterator[None]:
    """Refuse to start if another command is going to write one of `outputs`, named by flag."""
    with ExitStack() as held:
        for flag, path in outputs.items():
            if path is None:
                continue
            lock = path.resolve().with_name(f".{path.resolve().name}.lock")
            try:
                held.enter_context(FileLock(lock, timeout=0))
            except Timeout:
                raise TorchmedicError(
                    f"another torchmedic command is running, and will write '{path}'",
                    f"wait for it to end, or give {flag} another name",
                ) from None
            held.callback(lock.unlink, missing_ok=True)
            if os.name == "posix":
                held.enter_context(removed_afterwards(lock))
        yield


@contextmanager
def open_session(
    command: str, settings: Settings, outputs: dict[str, Path | None] | None = None
) -> Iterator[Session]:
    """A session that also writes `--html`. `outputs` are the command's own files, by flag.

    An error that comes after something was measured carries the run, so that it can be shown.
    """
    require_doctor_extra()
    with holding(settings.outputs | (outputs or {})):
        session = Session(command, settings)
        try:
            with ExitStack() as at_exit:
                at_exit.callback(_write_html, session)
                yield at_exit.enter_context(session)
        except TorchmedicError as error:
            if session.has_measured:
                error.run = session.run
            raise


def write_recipe(session: Session, recipe: Recipe, path: Path) -> None:
    if copy := save_recipe(recipe, path):
        note = f"The earlier {path} may hold your edits, so it is kept as {copy}."
        session.run.notes.append(note)
        session.progress.announce(note)  # An interrupt may leave no report.


def _write_html(session: Session) -> None:
    path = session.settings.html
    if path and session.may_write(path):
        from torchmedic.report import assemble, html  # Its libraries are slow to import.

        write_text(path, html.render(assemble.view_of(session.run)))
