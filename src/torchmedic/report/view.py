"""What a report says, in a form that every renderer takes. All strings are plain text."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torchmedic.records.run import Comparison, Result


@dataclass(frozen=True)
class Table:
    title: str
    # Empty for a table that needs no header.
    columns: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class Text:
    title: str
    lines: list[str]
    # Lines to paste, which must not be wrapped.
    code: bool = False


@dataclass(frozen=True)
class Step:
    """One thing to do, and the lines to paste for it."""

    text: str
    code: list[str] = field(default_factory=list)
    # Another way to do the same, which takes this step's place.
    alternative: "Step | None" = None


@dataclass(frozen=True)
class Steps:
    """Shown with numbers, since all of them are needed."""

    title: str
    steps: list[Step]


@dataclass(frozen=True)
class Heading:
    """Opens a section, to which the blocks belong until the next heading."""

    title: str


Block = Table | Text | Steps | Heading


@dataclass(frozen=True)
class Axis:
    label: str
    # With "s" or "B", the renderer picks the multiple. "%" takes shares of 1.
    unit: str = ""
    log: bool = False
    # Whether a difference far under 1% matters, and so may fill the axis.
    fine: bool = False


@dataclass(frozen=True)
class Series:
    name: str
    x: Sequence[float]
    y: Sequence[float]


@dataclass(frozen=True)
class Chart:
    """Points, or lines through them. `level` is a height to compare them with."""

    title: str
    caption: str
    x: Axis
    y: Axis
    series: list[Series]
    joined: bool = False
    level: float | None = None


@dataclass(frozen=True)
class Bars:
    """One bar for each name in each group; None where a group lacks that name."""

    title: str
    caption: str
    x: Axis
    names: list[str]
    groups: dict[str, list[float | None]]


@dataclass(frozen=True)
class Speedups:
    title: str
    caption: str
    rows: list[tuple[str, Comparison]]


Plot = Chart | Bars | Speedups


@dataclass(frozen=True)
class Entry:
    """A result, for the exports. Its `name` is the same in every run of the same command.

    It is `reported` unless it was only a step on the way, such as a trial in a search.
    """

    workload: str
    label: str
    result: Result
    comparison: Comparison | None
    reported: bool

    @property
    def name(self) -> str:
        return f"{self.workload}, {self.label}"


@dataclass(frozen=True)
class View:
    """A terminal shows no plots and no appendix. The first plot leads the HTML page."""

    title: str
    conclusion: str
    blocks: list[Block] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    appendix: list[Block] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    # The CPU and the versions, in one line.
    origin: str = ""
    # How far the conclusion was checked, which stands right under it.
    assurance: str = ""
    # What a terminal shows only under --verbose.
    details: list[Block] = field(default_factory=list)

    def in_detail(self) -> "View":
        return replace(self, blocks=self.blocks + self.details, details=[])


def _is_empty(block: Block) -> bool:
    if isinstance(block, Table):
        return not block.rows
    if isinstance(block, Steps):
        return not block.steps
    return isinstance(block, Text) and not block.lines


def filled(blocks: list[Block]) -> list[Block]:
    return [block for block in blocks if not _is_empty(block)]


def section(title: str, blocks: list[Block]) -> list[Block]:
    """The blocks under a heading, or nothing if they are all empty."""
    return [Heading(title), *filled(blocks)] if filled(blocks) else []
