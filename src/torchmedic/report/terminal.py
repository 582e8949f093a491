"""A view on a terminal, or as plain text when piped."""

from rich import table, text
from rich.console import Console
from rich.padding import Padding

from torchmedic.report.view import Table, View


def printable(value: str) -> str:
    """Names come from users' models and files, and must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in value)


def _plain(value: str, style: str = "") -> text.Text:
    return text.Text(printable(value), style)


def _table(block: Table) -> table.Table:
    grid = table.Table(
        box=None, show_header=bool(block.columns), pad_edge=False, header_style="dim"
    )
    for name in block.columns or [""] * len(block.rows[0]):
        grid.add_column(_plain(name), overflow="fold")
    for row in block.rows:
        grid.add_row(*map(_plain, row))
    return grid


def show(view: View) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, 120)
    with console.capture() as captured:
        console.print(_plain(view.title, "dim"))
        console.print(_plain(view.conclusion, "bold"))
        for block in view.blocks:
            console.print()
            if block.title:
                console.print(_plain(block.title, "bold"))
            if isinstance(block, Table):
                console.print(Padding.indent(_table(block), 2))
            elif block.code:
                console.print(
                    _plain("\n".join(f"  {line}" for line in block.lines)), soft_wrap=True
                )
            else:
                console.print(
                    Padding.indent(_plain("\n".join(block.lines)), 2 if block.title else 0)
                )
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
