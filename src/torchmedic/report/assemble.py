"""The whole view of a run: its command's own part, and what every run has."""

from dataclasses import replace
from typing import Any

from torchmedic.core.units import format_size
from torchmedic.records.run import Run, format_knobs
from torchmedic.report import phrases, program
from torchmedic.report.entries import entries, workload_name
from torchmedic.report.plots import plots
from torchmedic.report.view import Block, Entry, Table, Text, View, filled
from torchmedic.report.views import bench, check, doctor, env, scan

_VIEWS = {
    "bench": bench.view,
    "check": check.view,
    "doctor": doctor.view,
    "env": env.view,
    "scan": scan.view,
}
_MOST_ROWS = 2000
_SHOWN = {
    "latency_mean": "mean latency",
    "latency_p50": "p50",
    "rss_peak": "peak memory",
    "rss_growth": "growth",
    "storage_bytes": "storage",
    "error": "error",
    "values": "values",
    "subnormal": "subnormal",
    "nan": "NaN",
    "infinite": "infinite",
}


def view_of(run: Run) -> View:
    named = entries(run)
    if "program" in run.summary:
        own, drawn = program.view(run, _own_view), program.plots(run)
    else:
        own, drawn = _own_view(run), plots(run, named)
    if not run.complete and "ended early" not in own.conclusion:
        own = replace(own, conclusion=f"The run ended early. {own.conclusion}")
    findings = phrases.findings(run.findings, _MOST_ROWS)
    shown_in_full = any(isinstance(b, Table) and b.rows == findings.rows for b in own.blocks)
    appendix: list[Block] = [
        replace(findings, title="Every finding", rows=[] if shown_in_full else findings.rows),
        _results("Every result", named),
    ]
    hosts = {f"Host {name}": info for name, info in run.summary.get("hosts", {}).items()}
    for title, info in ({"Machine": run.machine} | hosts).items():
        appendix.append(Table(title, [], [list(item) for item in machine_facts(info).items()]))
    measured_on = dict.fromkeys(map(_origin, hosts.values() or [run.machine]))
    return replace(
        own,
        blocks=filled(own.blocks),
        details=filled(own.details),
        plots=drawn,
        appendix=filled(appendix),
        entries=named,
        origin="; ".join(filter(None, [*measured_on, run.started])),
    )


def _origin(machine: dict[str, Any]) -> str:
    versions = [f"{key} {machine[key]}" for key in ("torch", "torchmedic") if machine.get(key)]
    return ", ".join(filter(None, [machine.get("cpu"), *versions]))


def _own_view(run: Run) -> View:
    """A plain one for an unknown command, or for a run without the summary that its view reads."""
    try:
        return _VIEWS.get(run.command, _plain_view)(run)
    except (LookupError, StopIteration):
        if run.complete and run.summary:
            raise
        return _plain_view(run)


def _plain_view(run: Run) -> View:
    done = sum(result.status == "ok" for result in run.results)
    conclusion = f"{done} of {phrases.count(len(run.results), 'result')} ran to the end."
    table = _results("", [entry for entry in entries(run) if entry.reported])
    return View(
        run.command, conclusion, [table, phrases.findings(run.findings), Text("", run.notes)]
    )


def _results(title: str, named: list[Entry]) -> Table:
    metrics = [name for name in _SHOWN if any(name in entry.result.metrics for entry in named)]
    columns = ["id", "stage", "workload", "knobs", "status", *map(_SHOWN.__getitem__, metrics)]
    rows = [
        [
            result.id,
            result.stage,
            workload_name(result),
            format_knobs(result.knobs) if result.knobs else "",
            f"{result.status}: {result.reason}" if result.reason else result.status,
            *(phrases.metric(result, name) for name in metrics),
            f"{phrases.speedup(vars(timing))} over {timing.baseline}" if timing else "",
        ]
        for result, timing in {e.result.id: (e.result, e.comparison) for e in named}.values()
    ]
    used = [index for index in range(len(columns) + 1) if any(row[index] for row in rows)]
    if rows[_MOST_ROWS:]:
        title = f"The first {_MOST_ROWS} results; --format csv has all {len(rows)}"
    columns, *rows = ([row[i] for i in used] for row in [[*columns, "speed-up"], *rows])
    return Table(title, columns, rows[:_MOST_ROWS])


def machine_facts(machine: dict[str, Any]) -> dict[str, str]:
    info = {key: value for key, value in machine.items() if key != "environment"}
    if "memory" in info:
        info["memory"] = format_size(info["memory"])
    info |= machine.get("environment", {})
    return {key: "none" if value is None else str(value) for key, value in info.items()}
