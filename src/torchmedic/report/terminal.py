"""A view on a terminal, or as plain text when piped. Lines break only between words."""

import re
import shutil
import textwrap
from collections.abc import Iterator
from itertools import zip_longest

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text as Styled

from torchmedic.report import columns
from torchmedic.report.view import Block, Heading, Step, Steps, Table, View

# For a pipe, unless COLUMNS says otherwise.
_DEFAULT_SIZE = (120, 24)
_INDENT = "  "
# While a line is wrapped, a figure is tied to its unit by a character that `printable` never gives.
_SPACE_BEFORE_UNIT = re.compile(r"(?<=\d) (?=([mun]?s|[KMG]iB)\b)")
_GLUE = "\0"

# A line's text, and its style in rich's words.
_Line = tuple[str, str]


def printable(value: str) -> str:
    """Names come from users' models and files, and must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in value)


def _wrap(text: str, width: int) -> list[str]:
    wrapper = textwrap.TextWrapper(max(width, 1), break_long_words=False, break_on_hyphens=False)
    lines = _SPACE_BEFORE_UNIT.sub(_GLUE, printable(text)).split("\n")
    return [part.replace(_GLUE, " ") for line in lines for part in wrapper.wrap(line) or [""]]


def _styled(lines: list[str], style: str = "") -> list[_Line]:
    return [(line, style) for line in lines]


def _indented(lines: list[_Line], indent: str = _INDENT) -> list[_Line]:
    return [(indent + text, style) for text, style in lines]


def _row(cells: list[str], widths: list[int]) -> Iterator[str]:
    wrapped = [_wrap(cell, width) for cell, width in zip(cells, widths, strict=True)]
    for parts in zip_longest(*wrapped, fillvalue=""):
        yield "".join(
            part + " " * (width - cell_len(part) + columns.GAP)
            for part, width in zip(parts, widths, strict=True)
        )


def _stacked(table: Table, width: int) -> Iterator[_Line]:
    """Each row as its first cell, with the others below it under their columns' names."""
    names = table.columns[1:] or [""] * (len(table.rows[0]) - 1)
    for first, *cells in table.rows:
        if first:
            yield from _styled(_wrap(first, width))
        named = [
            f"{n}: {cell}" if n else cell for n, cell in zip(names, cells, strict=True) if cell
        ]
        separator = "; " if all(map(columns.stays_whole, cells)) else "\n"
        yield from _indented(_styled(_wrap(separator.join(named), width - len(_INDENT))))


def _table(given: Table, width: int) -> list[_Line]:
    rows = [[printable(cell) for cell in row] for row in given.rows]
    table = Table(given.title, [printable(name) for name in given.columns], rows)
    widths = columns.fit(table, width)
    if widths is None:
        return list(_stacked(table, width))
    header = _styled(list(_row(table.columns, widths)), "dim") if table.columns else []
    return header + _styled([line for row in rows for line in _row(row, widths)])


def _code(lines: list[str]) -> list[_Line]:
    """Never wrapped, so that it can be pasted."""
    return _styled([part for line in lines for part in printable(line).split("\n")], "cyan")


def _step(step: Step, width: int) -> list[_Line]:
    lines = _styled(_wrap(step.text, width)) + _indented(_code(step.code))
    return lines + (_step(step.alternative, width) if step.alternative else [])


def _steps(block: Steps, width: int) -> Iterator[_Line]:
    for number, step in enumerate(block.steps, 1):
        label = f"{number}. "
        (first, style), *rest = _step(step, width - len(label))
        yield label + first, style
        yield from _indented(rest, " " * len(label))


def _body(block: Block, width: int) -> list[_Line]:
    if isinstance(block, Heading):
        return []
    if isinstance(block, Table):
        return _table(block, width)
    if isinstance(block, Steps):
        return list(_steps(block, width))
    return _code(block.lines) if block.code else _styled(_wrap("\n".join(block.lines), width))


def _block(block: Block, width: int, in_section: bool) -> list[_Line]:
    """A section's blocks are all indented. Elsewhere only a paragraph with no title is not."""
    inner = width - len(_INDENT)
    if in_section and not isinstance(block, Heading):
        title = _styled(_wrap(f"{block.title}:", inner)) if block.title else []
        body = _indented(_body(block, inner - len(_INDENT))) if title else _body(block, inner)
        return _indented(title + body)
    title = _styled(_wrap(block.title, width), "bold") if block.title else []
    if title or isinstance(block, Table | Steps) or getattr(block, "code", False):
        return title + _indented(_body(block, inner))
    return _body(block, width)


def _lines(view: View, width: int) -> Iterator[_Line]:
    yield from _styled(_wrap(view.title, width), "dim")
    yield from _styled(_wrap(view.conclusion, width), "bold")
    if view.assurance:
        yield from _styled(_wrap(view.assurance, width))
    in_section, follows_heading = False, False
    for block in view.blocks:
        if not follows_heading:
            yield "", ""
        follows_heading = isinstance(block, Heading)
        in_section = in_section or follows_heading
        yield from _block(block, width, in_section)


def show(view: View) -> None:
    console = Console(highlight=False)
    for text, style in _lines(view, shutil.get_terminal_size(_DEFAULT_SIZE).columns):
        console.print(Styled(text.rstrip(), style), soft_wrap=True)
