"""A log of production shapes, one request a line: text, CSV, TSV or JSON Lines."""

import csv
import io
import itertools
import json
import re
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path

from torchmedic.core.errors import TorchmedicError
from torchmedic.core.files import read_text
from torchmedic.core.units import plain
from torchmedic.workloads import logtable
from torchmedic.workloads.shapes import InputSpec, parse_spec

MAX_LINES = 10_000_000
MAX_LINE_LENGTH = 100_000

_HINT = (
    "write one request a line, like 1x3x224x224 or input_ids=1x37 attention_mask=1x37; "
    "a table with further columns needs a header that calls one of them shape"
)
_SUMMARY_HINT = "delete the line, or start it with #"
_SHAPE = r"torch\.size\(\[[^()\[\]]*\]\)|[(\[][^()\[\]]*[)\]]|(?<![\w.])\d+(?:\s*[x*]\s*\d+)+"
_ARGUMENT = re.compile(
    rf"(?:\b([a-z_]\w*)\s*[=:]\s*)?({_SHAPE}|(?<==)\d+(?![\w.,]))(:[\w.]+)?", re.IGNORECASE
)
# What no title or header has. It also matches a mistyped first request, which must not be skipped.
_DATA = re.compile(
    r"""^["'\s]*(?:[-+]?\d|[(\[{][\s\d"(\[{)\]]|torch\.)|\d\s*[x*]\s*\d|[(\[]\s*\d+\s*[,\]]"""
    r"""|[,;\t|=]["\s]*\d+["\s]*(?:[,;\t|]|$)""",
    re.IGNORECASE,
)
# Neither a column called # nor a spreadsheet's #REF! starts a comment.
_COMMENT = re.compile(r"""("[^"]*")|(?:^|\s|(?<=[\d)\]]))(?:#(?![,;]|N/A|[A-Z/0]+[!?])|//).*""")
# The start of a JSON array of requests, below any comments or the fence of a pasted block.
_ARRAY = re.compile(r'(?:\s*(?:```|//|#).*\n)*\s*(?P<array>\[)\s*(?P<entry>[\[{"])')
_OPEN_CELL = re.compile(r'(?!\s*(?:[#{]|//))(?:.*[,;\t])?"[^"]*$')
_SPELLED_OUT = re.compile(r"[x*(\[=]", re.IGNORECASE)
_SIZE = re.compile(r"(?<![a-wyzA-WYZ_0-9.])([1-9][0-9]{0,8})(?![0-9])")


def _arguments(text: str) -> list[InputSpec]:
    """One shape in any spelling, or several that each have brackets or an x of their own."""
    text = text.replace('"', "").replace("'", "")
    found = _ARGUMENT.findall(text)
    if found and not _ARGUMENT.sub("", text).strip(" \t,;|()[]"):
        return [parse_spec(f"{name}={shape}{dtype}") for name, shape, dtype in found]
    return [parse_spec(text.strip(" \t,;|"))]


def _array_as_lines(text: str, path: Path) -> str:
    """One JSON array may hold the requests. Its entries are numbered as if each had a line."""
    start = _ARRAY.match(text)
    if not start:
        return text
    array_text = text[start.start("array") :].rstrip("`\n\t ")
    of_objects = start["entry"] == "{"
    # In a text file, one line of [[1, 5], [1, 7]] is a request with two inputs.
    if not (of_objects or "\n" in array_text or path.suffix.lower() == ".json"):
        return text
    try:
        return "\n".join(map(json.dumps, json.loads(array_text)))
    except (ValueError, RecursionError) as error:
        if of_objects:
            raise TorchmedicError(f"--shapes '{path}' is not valid JSON: {error}", _HINT) from None
        return text


def _rows(text: str, path: Path) -> Iterator[tuple[int, str]]:
    """Numbered lines. One that ends within a quoted cell goes on to the closing quote."""
    lines = enumerate(io.StringIO(text), 1)
    for number, line in lines:
        if line.count('"') % 2 and _OPEN_CELL.match(line):
            parts = [line]
            for _, more in lines:
                parts.append(more)
                if more.count('"') % 2:
                    break
            else:
                raise TorchmedicError(f"--shapes '{path}', line {number}: a quote is never closed")
            line = " ".join(part.rstrip("\n") for part in parts)
        yield number, line


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line that says something, with its number."""
    text = plain(read_text(path, "--shapes"))
    if text.count("\n") > MAX_LINES:
        raise TorchmedicError(
            f"--shapes '{path}' has over {MAX_LINES} lines, which is the limit", "give a part of it"
        )
    text = _array_as_lines(text, path)
    for number, line in _rows(text, path):
        if len(line) > MAX_LINE_LENGTH:
            raise TorchmedicError(
                f"--shapes '{path}', line {number}: it is over {MAX_LINE_LENGTH} characters long",
                _HINT,
            )
        if "#" in line or "//" in line:
            line = _COMMENT.sub(r"\1", line)
        if line.strip(' \t\n,;|"-=\x1a') and not line.startswith(("sep=", "```")):
            yield number, line.strip(" \n")


class _Reader:
    def __init__(self, above: Sequence[str], number: int, line: str) -> None:
        self.names, self.delimiter = logtable.find_header(above, line)
        self._first_cells = logtable.cells(line, self.delimiter) if self.names else []
        self.first: list[InputSpec] = []
        self._first_number = number
        self._columns: logtable.Columns | None = None
        # Texts less their numbers, which were seen to be the sizes in order. A text that differs
        # from one only in its numbers needs no parsing, which makes a long log ten times faster.
        self._known: set[tuple[str, ...]] = set()

    def _texts(self, line: str) -> list[str]:
        if line.startswith("{"):
            row = logtable.fields(json.loads(line.removesuffix(",")))
        elif self.names:
            found = logtable.cells(line, self.delimiter)
            logtable.check_label(found, self._first_cells)
            if len(found) > len(self.names):
                raise ValueError(f"it has {len(found)} cells, and the header {len(self.names)}")
            row = dict(zip(self.names, found, strict=False))
        else:
            return [line]
        self._columns = self._columns or logtable.Columns(self.names or list(row), row)
        return self._columns.request(row)

    def sizes(self, line: str) -> list[int]:
        texts = self._texts(line)
        parts = _SIZE.split("\n".join(texts))
        frame, numbers = tuple(parts[::2]), list(map(int, parts[1::2]))
        if frame in self._known:
            return numbers
        request = [spec for text in texts for spec in _arguments(text)]
        self.first = self.first or request
        ordered = self._like_first(request)
        sizes = [size for spec in ordered for size in spec.largest]
        if sizes == numbers and all(a is b for a, b in zip(ordered, request, strict=True)):
            self._known.add(frame)
        return sizes

    def could_be_summed(self, line: str) -> bool:
        """Whether each size has a cell of its own, which a spreadsheet can add up."""
        if self._columns:
            return self._columns.of_sizes and not line.startswith("{")
        return not _SPELLED_OUT.search(line)

    def _like_first(self, request: list[InputSpec]) -> list[InputSpec]:
        first, there = self.first, f"line {self._first_number}"
        if len(request) != len(first):
            raise ValueError(
                f"its number of inputs is {len(request)}, and {there} has {len(first)}"
            )
        order = {spec.name: index for index, spec in enumerate(first)}
        keywords = iter(sorted((s for s in request if s.name), key=lambda s: order.get(s.name, 0)))
        request = [next(keywords) if spec.name else spec for spec in request]
        for spec, model in zip(request, first, strict=True):
            if spec.varying:
                raise ValueError("a log holds sizes, and ranges belong in --input")
            if len(spec.dims) != len(model.dims):
                raise ValueError(f"its rank is {len(spec.dims)}, and {there} has {len(model.dims)}")
            if (spec.name, spec.dtype) != (model.name, model.dtype):
                raise ValueError(f"{spec} has another name or dtype than {model} in {there}")
        return request


def read_log(path: Path) -> tuple[list[InputSpec], Sequence[int]]:
    """The first request, and the sizes of all, which have its arguments, ranks and dtypes."""
    lines = _lines(path)
    above: list[str] = []
    for start in lines:
        if _DATA.search(start[1]):
            break
        above = [*above[-20:], start[1]]
    else:
        raise TorchmedicError(f"--shapes '{path}' holds no shape", _HINT)
    sizes, (number, line) = array("q"), start
    try:
        reader = _Reader(above, number, line)
        for number, line in itertools.chain([start], lines):  # noqa: B007
            if line not in above:  # Logs that were joined repeat their header.
                sizes.extend(reader.sizes(line))
        # A total that has no label, or one in another language, is known by its numbers.
        ends = [(number, line), start]
        for number, line in ends:  # noqa: B007
            summable = sizes and line not in above and reader.could_be_summed(line)
            if summable and logtable.is_sum_of_others(reader.sizes(line), sizes):
                raise logtable.SummaryRow("each size is the sum of its column, so this is a total")
    except (ValueError, RecursionError, csv.Error) as error:
        cause = f"it is not JSON ({error.msg})" if hasattr(error, "msg") else error
        hint = _SUMMARY_HINT if isinstance(error, logtable.SummaryRow) else _HINT
        raise TorchmedicError(
            f"--shapes '{path}', line {number}: {line!r:.80}: {cause}", hint
        ) from None
    if not sizes:
        raise TorchmedicError(f"--shapes '{path}' holds no size", _HINT)
    return reader.first, sizes
