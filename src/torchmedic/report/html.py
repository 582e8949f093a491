"""A view as one HTML file that loads nothing and runs nothing."""

import base64
from importlib.resources import files

import jinja2

from torchmedic.report.terminal import printable
from torchmedic.report.view import Plot, View


def _picture(plot: Plot) -> str:
    """An SVG that is shown as an image can hold no script, and no id that clashes."""
    from torchmedic.report.draw import svg  # matplotlib is slow to import

    return "data:image/svg+xml;base64," + base64.b64encode(svg(plot).encode()).decode()


def render(view: View) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    page = files("torchmedic.report").joinpath("page.html").read_text(encoding="utf-8")
    return environment.from_string(page).render(view=view, picture=_picture)
