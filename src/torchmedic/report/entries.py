"""A run's results under names that stay the same from run to run."""

from collections import Counter
from typing import Any

from torchmedic.records.run import Result, Run, format_knobs
from torchmedic.report.view import Entry

# The stages that only lead up to a command's figures.
_STEPS = {
    "doctor": ("describe", "gate", "search", "serve", "threads", "memory"),
    "bench": ("describe", "gate", "memory"),
}


def format_params(params: dict[str, Any]) -> str:
    return " ".join(f"{name}={_value(value)}" for name, value in params.items())


def _value(value: Any) -> str:
    return "x".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def workload_name(result: Result) -> str:
    """With what sets it apart from the run's other workloads: its case, or its parameters."""
    detail = result.details.get("case") or format_params(result.params)
    return result.workload if detail in ("", result.workload) else f"{result.workload} {detail}"


def _sides(run: Run) -> list[tuple[str, Result]]:
    """The doctor's two sides are named by role, since the next run may find another recipe."""
    recipes = {f" on {kind['cpu']}": kind.get("recipe") for kind in run.summary.get("kinds", [])}
    models = run.summary.get("program", {}).get("models", {}).values()
    own = [facts["run"]["recipe"] for facts in models if "run" in facts] or [run.recipe]
    return [
        (role + place, run.result(recipe[key]))
        for place, recipe in [*recipes.items(), *(("", recipe) for recipe in own)]
        for role, key in [("before", "baseline"), ("after", "candidate")]
        if recipe
    ]


def entries(run: Run) -> list[Entry]:
    comparisons = {comparison.candidate: comparison for comparison in run.comparisons}
    sides, fixed = _sides(run), {"threads": run.options.get("threads")}
    # A side's parameters, such as its count of workers, belong to its recipe.
    found = [(result.workload, label, result, True) for label, result in sides]
    for result in run.results:
        if all(result is not side for _, side in sides):
            own = {k: v for k, v in sorted(result.knobs.items()) if fixed.get(k) != v}
            reported = not sides and result.stage not in _STEPS.get(run.command, ())
            found.append((workload_name(result), format_knobs(own), result, reported))
    taken: Counter[tuple[str, str, bool]] = Counter()
    named = []
    for workload, label, result, reported in found:
        taken[key := (workload, label, reported)] += 1
        label += f" ({taken[key]})" if taken[key] > 1 else ""
        named.append(Entry(workload, label, result, comparisons.get(result.id), reported))
    return named
