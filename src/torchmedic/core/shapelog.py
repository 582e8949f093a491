"""A log of production shapes, one request a line: text, CSV, TSV or JSON Lines."""

import csv
import functools
import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torchmedic.core.errors import TorchmedicError
from torchmedic.core.files import read_text
from torchmedic.core.shapes import InputSpec, parse_spec, plain

Request = tuple[InputSpec, ...]
MAX_LINES = 10_000_000
MAX_LINE_LENGTH = 100_000

_HINT = (
    "write one request a line, like 1x3x224x224 or input_ids=1x37 attention_mask=1x37; "
    "a table with further columns needs a header that calls one of them shape"
)
_BRACKETED = r"[(\[][^()\[\]]*[)\]]"
_SHAPE = rf"torch\.size\(\[[^()\[\]]*\]\)|{_BRACKETED}|(?<![\w.])\d+(?:\s*[x*]\s*\d+)+"
_ARGUMENT = re.compile(
    rf"(?:\b([a-z_]\w*)\s*[=:]\s*)?({_SHAPE}|(?<==)\d+(?![\w.,]))(:[\w.]+)?", re.IGNORECASE
)
# What no title or header has. It also matches a mistyped first request, which must not be skipped.
_DATA = re.compile(
    r"""^["'\s]*(?:[-+]?\d|[(\[{][\s\d"(\[)\]]|torch\.)|\d\s*[x*]\s*\d|[(\[]\s*\d+\s*[,\]]"""
    r"""|[,;\t|]["\s]*\d+["\s]*(?:[,;\t|]|$)""",
    re.IGNORECASE,
)
# Words in the name of a column that describes a request and is none of its sizes.
_BOOKKEEPING = re.compile(
    r"^(?:time|unnamed.*|#|no|nr|row|line|request|req|step|)$|(?:^|_)(?:id|idx|index|ts|timestamp"
    r"|date|datetime|latency|duration|elapsed|ms|seconds|status|host|user|model|name|path|file"
    r"|note|notes|comment|output|out)(?:_|$)"
)


@functools.lru_cache(maxsize=2**16)
def _arguments(text: str) -> Request:
    """One shape in any spelling, or several that each have brackets or an x of their own."""
    found = _ARGUMENT.findall(text)
    if found and not _ARGUMENT.sub("", text).strip(" \t,;|()[]\"'"):
        return tuple(parse_spec(f"{name}={shape}{dtype}") for name, shape, dtype in found)
    return (parse_spec(text.replace('"', "").replace("'", "").strip(" \t,;|")),)


def _cells(line: str, delimiter: str) -> list[str]:
    """A table's row. A shape in brackets stays one cell, also without quotes."""
    cells: list[str] = []
    depth = 0
    for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)):
        if depth > 0:
            cells[-1] += f",{cell.strip()}"
        else:
            cells.append(cell.strip())
        depth += cell.count("(") + cell.count("[") - cell.count(")") - cell.count("]")
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _key(column: str) -> str:
    return re.sub(r"[^\w#]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", column)).lower().strip("_")


class _Columns:
    """Which columns hold the request, going by their names and the first row."""

    def __init__(self, names: Sequence[str], first: Sequence[str]) -> None:
        keys = {name: _key(name) for name in names}
        row = {n: cell for n, cell in zip(names, first, strict=False) if cell}
        kept = [name for name in row if not _BOOKKEEPING.search(keys[name])]
        if repeated := [name for name in kept if names.count(name) > 1]:
            raise ValueError(f"the header has the column {repeated[0]!r} twice")
        if "count" in keys.values():
            raise ValueError("a count column gives no order to replay; repeat the lines instead")
        shapes = [n for n in kept if "shape" in keys[n] or _ARGUMENT.match(row[n])]
        self.sizes = not shapes
        self.names = shapes or [name for name in kept if re.search(r"\d", row[name])]
        if not self.names:
            raise ValueError(f"no column of {', '.join(names)} holds a shape or a size")
        self.dtype = next((name for name in row if keys[name] == "dtype"), None)
        if self.dtype in self.names:
            self.names.remove(self.dtype)

    def request(self, row: dict[str, str]) -> Request:
        if missing := [name for name in self.names if not row.get(name)]:
            raise ValueError(f"{missing[0]!r} is missing")
        dtype = f":{row[self.dtype]}" if self.dtype and row.get(self.dtype) else ""
        cells = [row[name] for name in self.names]
        if self.sizes:
            return _sizes(tuple(cells), dtype)
        if len(cells) == 1 and not self.names[0].endswith(("_ids", "_values", "_features")):
            return _arguments(cells[0] + dtype)
        names = (re.sub(r"[ _.]?shape$", "", name, flags=re.IGNORECASE) for name in self.names)
        return tuple(_named(name, cell + dtype) for name, cell in zip(names, cells, strict=True))


@functools.lru_cache(maxsize=2**16)
def _sizes(cells: tuple[str, ...], dtype: str) -> Request:
    spec = parse_spec("x".join(cells) + dtype)
    if len(spec.dims) != len(cells):
        raise ValueError("each of its columns must hold one size")
    return (spec,)


@functools.lru_cache(maxsize=2**16)
def _named(name: str, cell: str) -> InputSpec:
    return parse_spec(f"{name}={cell}")


def _fields(record: dict[str, Any]) -> dict[str, str]:
    """A JSON object as a table's row. Objects inside it add their own fields."""
    row: dict[str, str] = {}
    for key, value in record.items():
        if not isinstance(value, dict):
            row[key] = "" if value is None else str(value)
        elif "shape" in value:
            row[key] = str(value["shape"]) + (f":{value['dtype']}" if "dtype" in value else "")
        elif not _BOOKKEEPING.search(_key(key)):
            row |= _fields(value)
    return row


class _Reader:
    def __init__(self, header: str, first: str) -> None:
        self.header, self.delimiter = header, ""
        self.names: list[str] = []
        self.columns: _Columns | None = None
        for delimiter in "\t;,| ":
            names = _cells(header, delimiter)
            fits = len(names) >= len(_cells(first, delimiter)) > 1 and all(names[1:])
            # Words above sizes are a title, unless one of them is a column's name.
            if fits and (delimiter != " " or "shape" in map(_key, names)):
                self.names, self.delimiter = names, delimiter
                break

    def request(self, line: str) -> Request:
        if line.startswith("{"):
            row = _fields(json.loads(line.removesuffix(",")))
        elif self.names:
            cells = _cells(line, self.delimiter)
            if len(cells) > len(self.names):
                raise ValueError(f"it has {len(cells)} cells, and the header {len(self.names)}")
            row = dict(zip(self.names, cells, strict=False))
        else:
            return _arguments(line)
        if self.columns is None:
            self.columns = _Columns(self.names or list(row), list(row.values()))
        return self.columns.request(row)


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    """Each line that says something, with its place."""
    text = plain(read_text(path, "--shapes"))
    if text.count("\n") > MAX_LINES:
        raise TorchmedicError(
            f"--shapes '{path}' has over {MAX_LINES} lines, which is the limit", "give a part of it"
        )
    if path.suffix.lower() == ".json":
        try:
            whole = json.loads(text)
        except (ValueError, RecursionError):
            whole = None  # JSON Lines go by that name too.
        if isinstance(whole, list) and not all(isinstance(item, int) for item in whole):
            yield from ((f"entry {n}", json.dumps(item)) for n, item in enumerate(whole, 1))
            return
    for number, line in enumerate(io.StringIO(text), 1):
        if len(line) > MAX_LINE_LENGTH:
            raise TorchmedicError(
                f"--shapes '{path}', line {number}: it is over {MAX_LINE_LENGTH} characters long",
                _HINT,
            )
        if ("#" in line or "//" in line) and not line.lstrip().startswith(("{", "#,", "#;")):
            line = re.sub(r"""("[^"]*")|(?:^|\s|(?<=[\d)\]]))(?:#|//).*""", r"\1", line)
        if line.strip(' \t\n,;|"-=\x1a') and not line.startswith("sep="):
            yield f"line {number}", line.strip(" \n")


def read_log(path: Path) -> Iterator[Request]:
    """The requests in order. All have the first one's arguments, ranks and dtypes."""
    lines, header = _lines(path), ""
    for place, line in lines:  # noqa: B007
        if _DATA.search(line):
            break
        header = line
    else:
        raise TorchmedicError(f"--shapes '{path}' holds no shape", _HINT)
    reader, first_place = _Reader(header, line), place
    first: Request = ()
    for place, text in itertools.chain([(first_place, line)], lines):
        if text == header:  # Logs that were joined repeat it.
            continue
        try:
            request = reader.request(text)
            first = first or request
            yield _like(first, request, first_place)
        except (ValueError, RecursionError, csv.Error) as error:
            cause = f"it is not JSON ({error.msg})" if hasattr(error, "msg") else error
            raise TorchmedicError(
                f"--shapes '{path}', {place}: {text!r:.80}: {cause}", _HINT
            ) from None


def _like(first: Request, request: Request, place: str) -> Request:
    if len(request) > 1 and request[-1].name:
        order = {spec.name: index for index, spec in enumerate(first)}
        if len(order) == len(first) or not first[0].name:
            request = tuple(sorted(request, key=lambda spec: order.get(spec.name, 0)))
    if len(request) != len(first):
        raise ValueError(f"its number of inputs is {len(request)}, and {place} has {len(first)}")
    for spec, model in zip(request, first, strict=True):
        if spec.varying:
            raise ValueError("a log holds sizes, and ranges belong in --input")
        if len(spec.dims) != len(model.dims):
            raise ValueError(f"its rank is {len(spec.dims)}, and {place} has {len(model.dims)}")
        if (spec.name, spec.dtype) != (model.name, model.dtype):
            raise ValueError(f"{spec} has another name or dtype than {model} in {place}")
    return request
