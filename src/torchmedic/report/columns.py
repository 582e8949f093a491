"""How wide a table's columns have to be, so that no name and no figure is split."""

from rich.cells import cell_len

from torchmedic.report.view import Table

GAP = 2
# A cell up to this long, such as `16.2 ms (40%)`, is one thing to a reader.
_LONGEST_WHOLE_CELL = 25
# A column of sentences is hard to read when it is narrower than this.
_NARROWEST_PROSE = 30


def stays_whole(cell: str) -> bool:
    return _longest(cell.splitlines()) <= _LONGEST_WHOLE_CELL


def _longest(pieces: list[str]) -> int:
    return max(map(cell_len, pieces), default=0)


def _least(cell: str) -> int:
    whole = _longest(cell.splitlines())
    if stays_whole(cell):
        return whole
    return max(_longest(cell.split()), min(whole, _NARROWEST_PROSE))


def _ranges(table: Table) -> list[tuple[int, int]]:
    """The least and the most that each column can use. A heading may wrap between its words."""
    headings = table.columns or [""] * len(table.rows[0])
    return [
        (
            max(_longest(heading.split()), *map(_least, cells)),
            max(_longest(cell.splitlines()) for cell in (heading, *cells)),
        )
        for heading, *cells in zip(headings, *table.rows, strict=True)
    ]


def _total(widths: list[int]) -> int:
    return sum(widths) + GAP * (len(widths) - 1)


def least_width(table: Table) -> int:
    return _total([least for least, _ in _ranges(table)])


def fit(table: Table, room: int) -> list[int] | None:
    """The columns' widths within `room`, or None if they cannot stand side by side."""
    if least_width(table) > room:
        return None
    ranges = _ranges(table)
    widths = [most for _, most in ranges]
    while _total(widths) > room:
        shrinkable = [index for index, (least, _) in enumerate(ranges) if widths[index] > least]
        widths[max(shrinkable, key=lambda index: widths[index])] -= 1
    return widths
