"""A view as GitHub's Markdown, for a pull request or a job summary."""

import re

from torchmedic.report.terminal import printable
from torchmedic.report.view import Block, Table, View

# What starts markup anywhere, then in some places only: within a word, a link, a line's start.
_MARKUP = re.compile(
    r"[\\`*\[\]<>|#~&$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+=](?!\w)|(?<=\d)[.)](?= )"
)


def _text(value: str) -> str:
    return _MARKUP.sub(lambda match: "\\" + match[0], " ".join(printable(value).split()))


def _block(block: Block) -> str:
    if isinstance(block, Table):
        header = block.columns or [""] * len(block.rows[0])
        rows = [map(_text, header), ["---"] * len(header), *(map(_text, row) for row in block.rows)]
        return "\n".join(f"| {' | '.join(row)} |" for row in rows)
    if block.code:
        code = printable("\n".join(block.lines))
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
        return f"{fence}text\n{code}\n{fence}"
    return "\n\n".join(map(_text, block.lines))


def render(view: View) -> str:
    parts = [f"## {_text(view.title)}", f"**{_text(view.conclusion)}**"]
    for block in view.blocks:
        parts += [block.title and f"### {_text(block.title)}", _block(block)]
    return "\n\n".join(filter(None, [*parts, _text(view.origin)])) + "\n"
