"""A bench run's results, each with its case, its name and its comparison."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torchmedic.records.run import Comparison, Result, Run, format_knobs
from torchmedic.report import phrases
from torchmedic.report.view import Table


@dataclass(frozen=True)
class Row:
    result: Result
    comparison: Comparison | None
    case: str
    # The knob values that set it apart within its case.
    variant: str
    # With the case, where there are several.
    name: str

    @property
    def ok(self) -> bool:
        return self.result.status == "ok"

    @property
    def speedup(self) -> str:
        return phrases.speedup(vars(self.comparison)) if self.comparison else "-"


Column = tuple[str, Callable[[Row], str]]


def rows_of(run: Run) -> list[Row]:
    cases: dict[str, list[Result]] = {}
    for result in run.results:
        if result.stage == "bench" and "case" in result.details:
            cases.setdefault(result.details["case"], []).append(result)
    rows = []
    for case, results in cases.items():
        first = min(results, key=lambda result: len(result.knobs)).knobs
        shared = {k for k, v in first.items() if all(r.knobs.get(k) == v for r in results)}
        shared = shared if results[1:] else shared & {"threads"}
        shared |= {"python"} if "backend" in first else set()
        for result in sorted(results, key=lambda result: result.details.get("place", 0)):
            variant = format_knobs({k: v for k, v in result.knobs.items() if k not in shared})
            name = f"{variant} on {case}" if len(cases) > 1 else variant
            rows.append(Row(result, run.comparison(result.id), case, variant, name))
    return rows


def metric(heading: str, name: str) -> Column:
    return heading, lambda row: phrases.metric(row.result, name)


def error(heading: str, name: str = "error") -> Column:
    return heading, lambda row: phrases.error(row.result.value(name))


def detail(heading: str, name: str) -> Column:
    return heading, lambda row: row.result.details.get(name) or "-"


def _verdict(row: Row) -> str:
    if "mismatch" in row.result.details:
        return "MISMATCH"
    return row.comparison.verdict if row.comparison else "-" if row.ok else row.result.status


VARIANT: Column = ("variant", lambda row: row.variant)
COMPARED: list[Column] = [("speed-up", lambda row: row.speedup), ("verdict", _verdict)]


def table(title: str, rows: Sequence[Row], columns: Sequence[Column]) -> Table:
    """Empty columns are left out. Where there are several cases, each is named once."""
    kept = [column for column in columns if any(column[1](row) != "-" for row in rows)]
    headings, cells = [name for name, _ in kept], [[cell(r) for _, cell in kept] for r in rows]
    cases = [row.case for row in rows]
    if len(set(cases)) > 1:
        headings.insert(0, "case")
        for line, case, before in zip(cells, cases, [None, *cases], strict=False):
            line.insert(0, "" if case == before else case)
    return Table(title, headings, cells)
