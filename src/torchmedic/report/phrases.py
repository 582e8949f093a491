"""How figures read in every report."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torchmedic.core.units import digits, format_size, format_time
from torchmedic.records.run import Finding, Result, Run, Variant, format_knobs
from torchmedic.report.view import Table


def metric(result: Result, name: str) -> str:
    if name not in result.metrics:
        return "-"
    value, unit = result.metrics[name].value, result.metrics[name].unit
    if isinstance(value, int) and not unit:
        return f"{value:,}"
    if not math.isfinite(value):
        return f"{value} {unit}".strip()
    if unit in ("s", "B"):
        return format_time(value) if unit == "s" else format_size(value)
    return f"{digits(value)} {unit}" if unit else f"{value:.5g}"


def error(value: float | None) -> str:
    return "-" if value is None else f"{value:.1e}" if value else "0"


def interval(comparison: Mapping[str, Any]) -> str:
    """Of a `Comparison`'s fields: `1.62 to 1.78`."""
    low, high = comparison["low"], comparison["high"]
    return "no interval" if low is None else f"{low:.2f} to {min(high, 9999):.2f}"


def speedup(comparison: Mapping[str, Any]) -> str:
    """Of a `Comparison`'s fields: `1.70x (1.62 to 1.78)`."""
    return f"{comparison['speedup']:.2f}x ({interval(comparison)})"


def count(number: float, noun: str) -> str:
    return f"{number:.0f} {noun}{'' if number == 1 else 's'}"


def title(run: Run) -> str:
    """Of a command on one target: the target, the shapes if it takes tensors, and the threads."""
    summary = run.summary
    parts = [f"{run.command} {summary.get('target', '')}"]
    if call := run.options.get("call"):
        parts[0] += f" --call {call}"
    if "inputs" in summary:
        parts.append(" ".join(spec.removesuffix(":float32") for spec in summary["inputs"]))
        parts.append(count(summary["threads"], "thread"))
    return ", ".join(filter(None, parts))


def listed(items: Sequence[str], most: int | None = None) -> str:
    """`a, b and c`, or `a, b and 3 more`."""
    if most and items[most:]:
        items = [*items[:most], f"{len(items) - most} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def own_knobs(run: Run, result: Result) -> str:
    """Without those that every variant of the run has."""
    fixed = ["threads"] if run.options.get("threads") else []
    return format_knobs(Variant(result.knobs).without(*fixed).knobs)


def findings(found: list[Finding], most: int = 6) -> Table:
    rows = [[finding.rule, finding.message] for finding in found[:most]]
    if found[most:]:
        rows.append(["", f"and {len(found) - most} more, which --json FILE saves"])
    return Table("Findings", [], rows)
