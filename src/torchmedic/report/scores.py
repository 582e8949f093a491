"""Scores by the user's metric, and the trade between speed and score."""

import math
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from torchmedic.core.units import format_size
from torchmedic.records.run import Comparison, Run, format_knobs
from torchmedic.records.scores import format_score
from torchmedic.report import phrases
from torchmedic.report.view import Axis, Block, Chart, Series, Table, Text

# A `Score`, and a row of the trade, as a run's summary holds them.
_Fields = Mapping[str, Any]

# The layers that are named for each precision. The recipe has them all.
_MOST_NAMES = 6
# No one means a lower score by "keeps the answers", so it is shown, but not suggested.
_LOWEST_SUGGESTION = 0.9
# A smaller gain is not worth a loss.
_LEAST_GAIN = 1.1


def _interval(score: _Fields) -> str:
    if score["low"] is None:
        return "no interval"
    return f"{format_score(score['low'])} to {format_score(score['high'])}"


def _amount(scoring: _Fields, score: _Fields, kind: str = "") -> str:
    samples = phrases.count(score["samples"], f"{kind}{scoring['sample']}")
    if score["count"] == score["samples"]:
        return samples
    return f"{score['count']:,} {scoring['unit']}s in {samples}"


def _worst(scoring: _Fields, score: _Fields) -> str:
    if score["worst"] == score["mean"]:
        return ""
    row = f"row {score['worst_row']} of " if scoring["batched"] else ""
    return (
        f"The worst {scoring['sample']}, {row}request {score['worst_request']} of your data, "
        f"scores {format_score(score['worst'])}."
    )


def describe_score(scoring: _Fields, score: _Fields, kind: str = "") -> str:
    """`kind` goes before the word for the samples, such as "held-out "."""
    interval = "" if score["low"] is None else f" (95% interval: {_interval(score)})"
    sentences = [
        f"By {scoring['metric']} it scores {format_score(score['mean'])}{interval} on "
        f"{_amount(scoring, score, kind)}, where {scoring['min_score']:g} was asked for.",
        _too_few(scoring, score, kind),
        _worst(scoring, score),
    ]
    return " ".join(filter(None, sentences))


def _too_few(scoring: _Fields, score: _Fields, kind: str) -> str:
    if not score["needed"]:
        return ""
    unit = scoring["sample"] if score["count"] == score["samples"] else scoring["unit"]
    cure = "give more real inputs"
    if scoring["scored_calls"] < scoring["real_calls"]:
        cure = "give a larger --budget"
    return (
        f"That is too few to trust the score: it takes about {score['needed']:,} {kind}{unit}s, "
        f"so {cure}."
    )


def score_sentence(run: Run) -> str:
    """For the doctor's headline: what a lossy recipe scored, or why the recipe is not lossy."""
    scoring = run.summary.get("scoring")
    if not scoring or scoring["min_score"] is None:
        return ""
    if score := scoring.get("score"):
        return describe_score(scoring, score, "held-out ")
    if score := scoring.get("unsettled"):
        return (
            "The recipe is not lossy, since the samples do not show that a faster setting reaches "
            f"the score. {describe_score(scoring, score, 'held-out ')}"
        )
    if untried := [c for c in scoring["changes"] if c in run.summary.get("untried", [])]:
        names = phrases.listed([format_knobs(change) for change in untried])
        minutes = math.ceil(2 * run.options["budget"] / 60)
        return (
            f"The recipe is not lossy: the budget had no room to try {names}. "
            f"Try --budget {minutes}m."
        )
    return "The recipe is not lossy: no lossy setting was both faster and seen to reach the score."


def score_method(run: Run) -> list[str]:
    """How the doctor came by its scores."""
    scoring = run.summary.get("scoring")
    if not scoring:
        return []
    calls = f"your {phrases.count(scoring['real_calls'], 'different call')}"
    if scoring["scored_calls"] < scoring["real_calls"]:
        calls = f"the {scoring['scored_calls']} that there was time for among {calls}"
    if scoring["min_score"] is None:
        return [f"The scores decided nothing. They are from half of the samples of {calls}."]
    text = (
        f"The samples of {calls} were split at random. The search chose on one half, and every "
        "score here is from the other."
    )
    if scoring.get("refused") and scoring.get("score"):
        earlier = phrases.count(scoring["refused"], "earlier finalist")
        text += f" That half had refused {earlier}, so the recipe's score is a little optimistic."
    return [text]


def _label(run: Run, row: _Fields) -> str:
    if not row["lossy"]:
        return str(run.summary["scoring"]["dtype"])
    label = format_knobs(row["lossy"])
    if row["exceptions"]:
        return f"{label}, {phrases.count(len(row['exceptions']), 'layer')} wider"
    return f"{label}, all layers" if row.get("layers") else label


def _timing(run: Run, row: _Fields) -> Comparison | None:
    if row["result"] == row["baseline"]:
        return Comparison(row["baseline"], row["result"], 1.0, 1.0, 1.0, "same")
    return run.comparison(row["result"])


def _rows(run: Run) -> list[tuple[_Fields, Comparison]]:
    """Those that were timed: the exact one first, and then the slowest."""
    trade = run.summary.get("scoring", {}).get("trade", [])
    timed = [(row, timing) for row in trade if (timing := _timing(run, row))]
    return sorted(timed, key=lambda pair: (bool(pair[0]["lossy"]), pair[1].speedup))


def trade_blocks(run: Run) -> list[Block]:
    if "scoring" not in run.summary:
        return []
    scoring, table, problems = run.summary["scoring"], [], []
    for row, timing in _rows(run):
        score = row.get("score")
        table.append(
            [
                _label(run, row) + (" (the recipe)" if row["in_recipe"] else ""),
                phrases.speedup(vars(timing)),
                format_size(row["weight_bytes"]) if "weight_bytes" in row else "-",
                f"{format_score(score['mean'])} ({_interval(score)})" if score else "-",
                format_score(score["worst"]) if score else "-",
            ]
        )
    for row in scoring.get("trade", []):
        result = run.result(row["result"])
        if problem := row.get("problem") or result.reason:
            problems.append(f"{_label(run, row)} was not measured in full: {problem}.")
    title = "Speed against score, from one launch each, with 95% intervals"
    columns = ["precision", "speed", "weights read", scoring["metric"]]
    columns.append(f"worst {scoring['sample']}")
    return [_kept_wide(run), Table(title, columns, table), Text("", problems)]


def _kept_wide(run: Run) -> Table:
    by_precision = defaultdict(list)
    for name, precision in run.summary["scoring"].get("exceptions", {}).items():
        by_precision[precision].append(name or "the model")
    rows = [[kind, phrases.listed(names, _MOST_NAMES)] for kind, names in by_precision.items()]
    return Table("Layers kept in a wider type, the most harmful first", [], rows)


def _min_score_to_admit(score: _Fields) -> float:
    """A round figure under the interval, so that the next run's samples will reach it too."""
    loss = max(1 - (score["mean"] if score["low"] is None else score["low"]), 1e-4)
    step = 10.0 ** math.floor(math.log10(loss))
    return round(1 - math.ceil(loss / step - 1e-9) * step, 6)


def suggested_flags(run: Run) -> list[str]:
    """What a metric would admit that the tolerance did not."""
    scoring, rows = run.summary.get("scoring"), _rows(run)
    held = next((timing for row, timing in rows if row["in_recipe"]), None)
    if not scoring or scoring["min_score"] is not None or held is None:
        return []
    faster = [
        (row, timing)
        for row, timing in rows
        if row["lossy"] and row.get("score") and timing.speedup > _LEAST_GAIN * held.speedup
    ]
    if not faster:
        return []
    close = [pair for pair in faster if pair[0]["score"]["mean"] >= _LOWEST_SUGGESTION]
    flag = f"--metric {shlex.quote(scoring['metric'])}"
    keeps = "With a higher --min-score, the most harmful layers stay in a wider type."
    if not close:
        return [
            f"The faster precisions lose much in all layers at once. {flag} --min-score 0.99 "
            "would look for the layers that must stay in a wider type."
        ]
    row, timing = close[-1]
    score = row["score"]
    least = max(_min_score_to_admit(score), _LOWEST_SUGGESTION)
    return [
        f"--tolerance judges by the worst single element. Adding {flag} --min-score {least:g} "
        f"would admit {format_knobs(row['lossy'])}, which scores {format_score(score['mean'])} on "
        f"{_amount(scoring, score)} and is {timing.speedup / held.speedup:.2f}x as fast as this "
        f"recipe. {keeps} {_too_few(scoring, score, '')}".strip()
    ]


def trade_plots(run: Run) -> Iterator[Chart]:
    series = [
        Series(_label(run, row), [timing.speedup], [row["score"]["mean"]])
        for row, timing in _rows(run)
        if row.get("score")
    ]
    if series[1:]:
        scoring = run.summary["scoring"]
        caption = "Upper right is better. Each point is from one launch and the held-out samples."
        if scoring["min_score"] is not None:
            caption += " The dashed line is --min-score."
        x, y = Axis("times as fast as the model as it is"), Axis(scoring["metric"], fine=True)
        yield Chart("Score against speed", caption, x, y, series, level=scoring["min_score"])
