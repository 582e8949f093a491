"""A view as one HTML file that loads nothing and runs nothing."""

import base64
from pathlib import Path

import jinja2

from torchmedic.report import columns
from torchmedic.report.terminal import printable
from torchmedic.report.view import Heading, Plot, Table, View

# The characters of a table's row that fit in a window of more than so many pixels.
_ROOM = {0: 42, 760: 85, 1160: 130}


def _picture(plot: Plot) -> str:
    """An SVG that is shown as an image can hold no script, and no id that clashes."""
    from torchmedic.report.draw import svg  # matplotlib is slow to import

    return "data:image/svg+xml;base64," + base64.b64encode(svg(plot).encode()).decode()


def _stacks_below(table: Table) -> int | str:
    """The width of window below which each row of a table becomes a short list."""
    needed = columns.least_width(table)
    return next((pixels for pixels, room in _ROOM.items() if needed <= room), "any")


def render(view: View) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    page = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    return environment.from_string(page).render(
        view=view,
        picture=_picture,
        stacks_below=_stacks_below,
        window_widths=[pixels for pixels in _ROOM if pixels],
        stays_whole=columns.stays_whole,
        has_sections=any(isinstance(block, Heading) for block in view.blocks),
    )
