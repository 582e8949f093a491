"""The tensors of a checkpoint that hold subnormal, NaN or infinite values."""

import shlex

from torchmedic.checkpoints.floats import KINDS, NARROW
from torchmedic.records.run import Result, Run
from torchmedic.report import phrases
from torchmedic.report.view import Block, Table, Text, View

_LABELS = ("subnormal", "NaN", "infinite")
_MOST_ROWS = 40


def view(run: Run) -> View:
    summary = run.summary
    read = [result for result in run.results if result.status == "ok"]
    found = [result for result in read if any(_counts(result))]
    found.sort(key=lambda result: (-sum(_counts(result)[1:]), -_counts(result)[0]))
    rows = [_row(result) for result in found]
    more = [f"and {len(rows) - _MOST_ROWS} more, which --json FILE saves"]
    blocks: list[Block] = [
        Table("", ["tensor", "dtype", "shape", *_LABELS, "share"], rows[:_MOST_ROWS]),
        Text("", more if rows[_MOST_ROWS:] else []),
        Table("Not read", [], [[r.workload, r.reason or ""] for r in run.results if r.reason]),
        _advice(run, found),
        Text("", run.notes),
    ]
    shards = f", {summary['shards']} files" if summary["shards"] > 1 else ""
    return View(f"scan {summary['file']}{shards}", _conclusion(run, read, found), blocks)


def _counts(result: Result) -> list[int]:
    return [int(result.value(kind) or 0) for kind in KINDS]


def _row(result: Result) -> list[str]:
    counts, shape = _counts(result), "x".join(map(str, result.params["shape"])) or "scalar"
    share = f"{100 * sum(counts) / (result.value('values') or 1):.3g}%"
    return [result.workload, result.params["dtype"], shape, *(f"{n:,}" for n in counts), share]


def _conclusion(run: Run, read: list[Result], found: list[Result]) -> str:
    if not run.complete:
        return f"The scan ended early, after {phrases.count(len(read), 'tensor')}."
    if not read:
        return "There is no float tensor to read."
    tensors = phrases.count(len(read), "float tensor")
    if not found:
        return f"No subnormal, NaN or infinite value in {tensors}."
    totals = [run.summary[kind] for kind in KINDS]
    what = [f"{n:,} {label}" for n, label in zip(totals, _LABELS, strict=True) if n]
    return f"{phrases.listed(what)} value{'s' * (sum(totals) > 1)}, in {len(found)} of {tensors}."


def _advice(run: Run, found: list[Result]) -> Text:
    summary = run.summary
    if summary["flushed"]:
        zeroed = f"{summary['subnormal']:,} subnormal value{'s' * (summary['subnormal'] != 1)}"
        return Text("", [f"Wrote {summary['flushed']}: {zeroed} zeroed, and all else as it was."])
    slow = any(r.value("subnormal") and not r.params["dtype"].startswith(NARROW) for r in found)
    command = f"torchmedic scan {shlex.quote(summary['file'])} --flush OUT"
    title = "Some CPUs are slow on subnormal values. This zeroes them in a copy"
    return Text(title, [command] if slow else [], code=True)
