"""A view as one HTML file that loads nothing and runs nothing."""

from importlib.resources import files

import jinja2

from torchmedic.report.terminal import printable
from torchmedic.report.view import View


def render(view: View) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    page = files("torchmedic.report").joinpath("page.html").read_text(encoding="utf-8")
    return environment.from_string(page).render(view=view)
