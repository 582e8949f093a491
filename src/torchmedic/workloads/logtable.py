"""The rows of a shape log that has columns: CSV, TSV or JSON objects."""

import csv
import re
from collections.abc import Sequence
from typing import Any

_SHAPE = re.compile(r"torch\.size|[(\[].*\d|\d+\s*[x*]\s*\d", re.IGNORECASE)
# Words in the name of a column that describes a request and is none of its sizes.
_BOOKKEEPING = re.compile(
    r"^(?:time|unnamed.*|#|no|nr|row|line|request|req|step|dtype|)$|(?:^|_)(?:id|idx|index|ts"
    r"|timestamp|date|datetime|latency|duration|elapsed|ms|seconds|status|host|user|model|name"
    r"|path|file|note|notes|comment|output|out)(?:_|$)"
)
# In the order that torch gives them.
_AXES = ["n b batch batch_size", "c channel channels", "d depth", "h height", "w width"]
_AXIS = {name: place for place, names in enumerate(_AXES) for name in names.split()}
_CHANNELS_LAST = ([0, 3, 4, 1], [3, 4, 1], [0, 2, 3, 4, 1])
# What a column of sizes holds, also where a size is missing.
_SIZE_LIKE = re.compile(r".*\d.*|-?inf(?:inity)?|nan?|n/a|null|none|#.*|-?", re.IGNORECASE)
_MAX_NAME_WORDS = 3
# What a spreadsheet calls a row that it computed from the others.
_TOTAL = re.compile(r"(?:.* )?(?:sub-?)?totals?\W*|totals? .*|sum\W*", re.IGNORECASE)
_STATISTIC = re.compile(
    r"(?:average|avg|mean|median|min(?:imum)?|max(?:imum)?|count|std(?:ev)?|\d\d%|p\d\d)\W*",
    re.IGNORECASE,
)
# With fewer sizes above it, a request may be their sum by chance, as 3x384 is of 1x128 and 2x256.
_MIN_SUMMED_SIZES = 5


class SummaryRow(ValueError):
    """A row that a spreadsheet computed from the requests."""


def check_label(row: Sequence[str], first: Sequence[str]) -> None:
    """Raises if the first cell of `row` calls it a total or the like. `first` is the top row."""
    column, label = next(((i, cell) for i, cell in enumerate(row) if cell), (0, ""))
    # Among ids or times, "mean" is a label. Among words, it may be the kind of pooling.
    among_words = column < len(first) and first[column].isalpha()
    if _TOTAL.fullmatch(label) or (_STATISTIC.fullmatch(label) and not among_words):
        raise SummaryRow(f"{label!r} marks a summary of other rows, not a request")


def is_sum_of_others(row: Sequence[int], table: Sequence[int]) -> bool:
    """`table` holds the sizes of every row in turn, those of `row` among them."""
    width = len(row)
    others = len(table) // width - 1
    if others < 2 or others * width < _MIN_SUMMED_SIZES:
        return False
    return all(sum(table[column::width]) == 2 * size for column, size in enumerate(row))


def cells(line: str, delimiter: str) -> list[str]:
    """A shape in brackets stays one cell, also without quotes."""
    quoted = '"' in line or delimiter == " "
    if quoted:
        parts = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    else:
        parts = line.split(delimiter)
    found: list[str] = []
    if "(" in line or "[" in line:
        depth = 0
        for part in map(str.strip, parts):
            found.append(f"{found.pop().removesuffix(',')},{part}" if depth > 0 else part)
            depth += part.count("(") + part.count("[") - part.count(")") - part.count("]")
    else:
        found = [part.strip() for part in parts]
    while found and not found[-1]:
        found.pop()
    return found


def _key(column: str) -> str:
    return re.sub(r"[^\w#]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", column)).lower().strip("_")


def find_header(above: Sequence[str], first: str) -> tuple[list[str], str]:
    """The columns' names and their delimiter, if a line `above` the `first` row fits it."""
    for line in reversed(above):
        for delimiter in "\t;,| ":
            names = cells(line, delimiter)
            fits = len(names) >= len(cells(first, delimiter)) > 1 and all(names[1:])
            # Words above sizes are a title, unless one of them is a column's name.
            if fits and (delimiter != " " or "shape" in map(_key, names)):
                return names, delimiter
    return [], ""


def fields(record: dict[str, Any]) -> dict[str, str]:
    """A JSON object as a row. Objects inside it add their own fields."""
    row: dict[str, str] = {}
    for key, value in record.items():
        if not isinstance(value, dict):
            row[key] = "" if value is None else str(value)
        elif "shape" in value:
            row[key] = str(value["shape"]) + (f":{value['dtype']}" if "dtype" in value else "")
        elif not _BOOKKEEPING.search(_key(key)):
            row |= fields(value)
    return row


def _holds_shapes(key: str, value: str) -> bool:
    # Above 1,3 the title "Shapes seen in production, May" looks like a header of two columns.
    is_title = value.isdecimal() and len(key.split("_")) > _MAX_NAME_WORDS
    return bool(_SHAPE.match(value)) or ("shape" in key and not is_title)


class Columns:
    """Which columns hold the request, going by their names and the first row."""

    def __init__(self, names: Sequence[str], first: dict[str, str]) -> None:
        keys = {name: _key(name) for name in names}
        kept = [name for name in names if not _BOOKKEEPING.search(keys[name])]
        if repeated := [name for name in kept if names.count(name) > 1]:
            raise ValueError(f"the header has the column {repeated[0]!r} twice")
        if "count" in keys.values():
            raise ValueError("a count column gives no order to replay; repeat the lines instead")
        shapes = [n for n in kept if _holds_shapes(keys[n], first.get(n, ""))]
        sizes = [n for n in kept if keys[n] in _AXIS or _SIZE_LIKE.fullmatch(first.get(n, ""))]
        axes = [_AXIS.get(keys[name], -1) for name in sizes]
        if -1 not in axes and axes not in _CHANNELS_LAST:
            sizes.sort(key=lambda name: _AXIS[keys[name]])
        self.names, self.of_sizes = shapes or sizes, not shapes
        if not self.names:
            raise ValueError(f"no column of {', '.join(names)} holds a shape or a size")
        self.dtype = next((name for name in names if keys[name] == "dtype"), None)
        # Of a single column, only a name such as input_ids is taken for an argument's.
        named = shapes[1:] or self.names[0].endswith(("_ids", "_values", "_features"))
        self.labels = [re.sub(r"(?i)[ _.]?shape$", "", n) + "=" if named else "" for n in shapes]

    def request(self, row: dict[str, str]) -> list[str]:
        """The text of each argument."""
        values = [row.get(name, "") for name in self.names]
        if not all(values):
            raise ValueError(f"{self.names[values.index('')]!r} is missing")
        dtype = f":{row[self.dtype]}" if self.dtype and row.get(self.dtype) else ""
        if not self.of_sizes:
            return [label + value + dtype for label, value in zip(self.labels, values, strict=True)]
        for value in values:
            if not value.removesuffix(".0").isdecimal():
                raise ValueError(f"{value!r:.40} is not a size")
        return ["x".join(values) + dtype]
