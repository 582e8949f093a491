"""What a report says, in a form that every renderer takes. All strings are plain text."""

import importlib
from dataclasses import dataclass, field

from torchmedic.core.records import Run


@dataclass(frozen=True)
class Table:
    title: str
    # Empty for a table that needs no header.
    columns: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class Text:
    title: str
    lines: list[str]
    # Lines to paste, which must not be wrapped.
    code: bool = False


Block = Table | Text


@dataclass(frozen=True)
class View:
    title: str
    conclusion: str
    blocks: list[Block] = field(default_factory=list)


def view_of(run: Run) -> View:
    """Each command has its view in `views/`, under the command's name."""
    view: View = importlib.import_module(f"{__package__}.views.{run.command}").view(run)
    blocks = [b for b in view.blocks if (b.rows if isinstance(b, Table) else b.lines)]
    return View(view.title, view.conclusion, blocks)
