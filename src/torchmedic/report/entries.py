"""A run's results under names that stay the same from run to run."""

from collections import Counter
from typing import Any

from torchmedic.core.records import Result, Run, format_knobs
from torchmedic.report.view import Entry

_STEPS = ("describe", "search", "gate")


def format_params(params: dict[str, Any]) -> str:
    return " ".join(f"{name}={_value(value)}" for name, value in params.items())


def _value(value: Any) -> str:
    return "x".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def workload_name(result: Result) -> str:
    return f"{result.workload} {format_params(result.params)}".strip()


def entries(run: Run) -> list[Entry]:
    """The doctor's two sides are named by role, since the next run may find another recipe."""
    comparisons = {comparison.candidate: comparison for comparison in run.comparisons}
    roles = [("before", "baseline"), ("after", "candidate")] if run.recipe else []
    sides = [(label, run.result((run.recipe or {})[key])) for label, key in roles]
    fixed = {"threads": run.options.get("threads")}
    found = [(label, result, True) for label, result in sides]
    for result in run.results:
        if all(result is not side for _, side in sides):
            own = {k: v for k, v in sorted(result.knobs.items()) if fixed.get(k) != v}
            reported = run.command != "doctor" and result.stage not in _STEPS
            found.append((format_knobs(own), result, reported))
    taken: Counter[tuple[str, bool]] = Counter()
    named = []
    for label, result, reported in found:
        name = f"{workload_name(result)}, {label}"
        taken[name, reported] += 1
        name += f" ({taken[name, reported]})" if taken[name, reported] > 1 else ""
        named.append(Entry(name, label, result, comparisons.get(result.id), reported))
    return named
