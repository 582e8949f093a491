"""A view on standard output, in the format asked for."""

import sys
from collections.abc import Sequence

from torchmedic.core.errors import unknown
from torchmedic.report import exports, html, markdown, terminal
from torchmedic.report.view import View

_RENDERERS = {
    "html": html.render,
    "markdown": markdown.render,
    "csv": exports.render_csv,
    "github-benchmark": exports.render_github_benchmark,
}
FORMATS = ("terminal", *_RENDERERS)


def parse_format(text: str, choices: Sequence[str] = FORMATS) -> str:
    if text.lower() not in choices:
        raise unknown("--format", text, choices)
    return text.lower()


def write(view: View, format: str) -> None:
    if format == "terminal":
        terminal.show(view)
    else:
        # These are files, which are UTF-8 whatever the locale.
        sys.stdout.buffer.write(_RENDERERS[format](view).encode())
        sys.stdout.buffer.flush()
