"""Variants side by side: for operators, targets and the studies of layouts."""

from collections import Counter

from torchmedic.records.run import Run
from torchmedic.report import phrases
from torchmedic.report.generation import speed_blocks
from torchmedic.report.view import Block, Text
from torchmedic.report.views.bench.rows import COMPARED, VARIANT, Row, detail, error, metric, table

_MOST_SENTENCES = 4
_WORDS = {"same": "the same", "inconclusive": "undecided"}


def _sentence(variant: str, rows: list[Row], baseline: str, several: bool) -> str:
    compared = [row.comparison for row in rows if row.comparison]
    if not several:
        verdict = {"faster": "faster than", "slower": "slower than", "same": "as fast as"}
        told = verdict.get(compared[0].verdict, "not clearly faster or slower than")
        return f"{variant} is {told} {baseline}: {rows[0].speedup}."
    counts = Counter(comparison.verdict for comparison in compared).most_common()
    told = ", ".join(f"{_WORDS.get(verdict, verdict)} in {count}" for verdict, count in counts)
    ratios = [comparison.speedup for comparison in compared]
    ends = " to ".join(dict.fromkeys(f"{ratio:.2f}x" for ratio in (min(ratios), max(ratios))))
    return f"{variant} is {told} of {phrases.count(len(ratios), 'case')} ({ends})."


def _conclusion(rows: list[Row]) -> str:
    variants: dict[str, list[Row]] = {}
    for row in rows:
        if row.comparison and "mismatch" not in row.result.details:
            variants.setdefault(row.variant, []).append(row)
    baseline = "the baseline" if rows[0].variant == "baseline" else rows[0].variant
    if not variants:
        times = sorted((row for row in rows if row.ok), key=_mean)
        ends = dict.fromkeys(
            phrases.metric(r.result, "latency_mean") for r in (times[0], times[-1])
        )
        return f"A call takes {' to '.join(ends)}."
    best = sorted(variants, key=lambda name: sum(map(_mean, variants[name])) / len(variants[name]))
    several = len({row.case for row in rows}) > 1
    sentences = [
        _sentence(name, variants[name], baseline, several) for name in best[:_MOST_SENTENCES]
    ]
    return f"{f'Against {baseline}: ' if several else ''}{' '.join(sentences)}"


def _mean(row: Row) -> float:
    return row.result.value("latency_mean") or 0.0


def _strides(row: Row) -> str:
    output = row.result.details.get("output")
    if not output:
        return "-"
    return "blocked" if output["blocked"] else ", ".join(map(str, output["strides"] or "-"))


def _channels_last(row: Row) -> str:
    output = row.result.details.get("output")
    return "-" if not output else "yes" if output["channels_last"] else "no"


def _memory_note(rows: list[Row]) -> list[str]:
    served = {row.result.details.get("memory_requests") for row in rows} - {None}
    counts = " or ".join(f"{count:.0f}" for count in sorted(served))  # type: ignore[type-var]
    return [f"Memory is resident, over {counts} requests in a fresh process."] if served else []


def report(run: Run, rows: list[Row]) -> tuple[str, list[Block]]:
    times = [VARIANT, metric("mean", "latency_mean"), *COMPARED]
    rates = [metric("rate", "flop_rate"), metric("rate", "byte_rate")]
    heap = metric("heap peak", "heap_peak")
    errors = [error("error"), error("gradients", "gradient_error")]
    blocks: list[Block]
    if run.summary.get("study") == "conv-layouts":
        outputs = [VARIANT, ("output strides", _strides), ("channels-last", _channels_last)]
        blocks = [table("Time", rows, [*times, heap]), table("Results", rows, outputs + errors)]
    elif any(row.result.details["method"] == "fresh" for row in rows):
        times[2:2] = [metric("p50", "latency_p50"), metric("p95", "latency_p95")]
        memory = [VARIANT, metric("initial", "rss_initial"), metric("growth", "rss_growth")]
        memory += [metric("set-up", "setup_time"), metric("first call", "warmup_time")]
        memory.append(detail("torch", "torch"))
        blocks = [table("Time", rows, times + errors), table("Memory and start", rows, memory)]
    else:
        blocks = [table("", rows, [*times, *rates, heap, *errors])]
    blocks += speed_blocks({row.name: row.result for row in rows})
    return _conclusion(rows), [*blocks, Text("", _memory_note(rows))]
