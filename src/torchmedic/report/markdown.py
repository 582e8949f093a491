"""A view as GitHub's Markdown, for a pull request or a job summary."""

import re
import textwrap

from torchmedic.report.terminal import printable
from torchmedic.report.view import Block, Heading, Step, Steps, Table, View

# What starts markup anywhere, then in some places only: within a word, a link, a line's start.
_MARKUP = re.compile(
    r"[\\`*\[\]<>|#~&$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+=](?!\w)|(?<=\d)[.)](?= )"
)


def _text(value: str) -> str:
    return _MARKUP.sub(lambda match: "\\" + match[0], " ".join(printable(value).split()))


def _code(lines: list[str]) -> str:
    code = printable("\n".join(lines))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}text\n{code}\n{fence}"


def _step(step: Step) -> str:
    parts = [_text(step.text)]
    if step.code:
        parts.append(_code(step.code))
    if step.alternative:
        parts.append(_step(step.alternative))
    return "\n\n".join(parts)


def _block(block: Block) -> str:
    if isinstance(block, Heading):
        return ""
    if isinstance(block, Steps):
        items = [textwrap.indent(_step(step), " " * 4).lstrip() for step in block.steps]
        return "\n\n".join(f"{number}.  {item}" for number, item in enumerate(items, 1))
    if isinstance(block, Table):
        header = block.columns or [""] * len(block.rows[0])
        rows = [map(_text, header), ["---"] * len(header), *(map(_text, row) for row in block.rows)]
        return "\n".join(f"| {' | '.join(row)} |" for row in rows)
    if block.code:
        return _code(block.lines)
    return "\n\n".join(map(_text, block.lines))


def render(view: View) -> str:
    parts = [f"## {_text(view.title)}", f"**{_text(view.conclusion)}**", _text(view.assurance)]
    has_sections = any(isinstance(block, Heading) for block in view.blocks)
    for block in view.blocks:
        level = "####" if has_sections and not isinstance(block, Heading) else "###"
        parts += [block.title and f"{level} {_text(block.title)}", _block(block)]
    return "\n\n".join(filter(None, [*parts, _text(view.origin)])) + "\n"
