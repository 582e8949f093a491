"""The trade between speed and score: each precision, timed and scored side by side."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from torchmedic.catalog.knobs import LOSSY, needing
from torchmedic.engine.measure.interleave import benchmark
from torchmedic.engine.measure.schedule import Schedule
from torchmedic.engine.processes.process import Failure
from torchmedic.engine.score.exceptions import exceptions_of, with_exceptions
from torchmedic.engine.score.precision_search import PrecisionSearch
from torchmedic.engine.score.scorer import Scorer
from torchmedic.engine.search.budget import Costs
from torchmedic.engine.search.space import changed
from torchmedic.records.protocol.score import InspectWeights
from torchmedic.records.run import Knobs, Variant, format_knobs

logger = logging.getLogger(__name__)


def trade_time(costs: Costs, scorer: Scorer, changes: Sequence[Knobs]) -> float:
    """Each row is scored on half of the calls, at about twice the original's speed."""
    rows = len(changes) + 2
    return costs.searching([{}] * (rows + 1)) + rows * (costs.fork + scorer.seconds / 4)


def trade_variants(
    exact: Variant, held: Variant, changes: Sequence[Knobs], search: PrecisionSearch | None
) -> list[Variant]:
    """The recipe's own variant, the best exact one, and each lossy change as it was tried."""
    variants = [held, exact]
    for change in changes:
        variant = held if change.items() <= held.knobs.items() else changed(exact, change)
        variants.append(with_exceptions(variant, {}))
        if search and (exceptions := search.fitted.get(search.setting(variant))):
            variants.append(with_exceptions(variant, exceptions))
    distinct: dict[str, Variant] = {}
    for variant in variants:
        key = sorted(variant.knobs.items()), sorted(exceptions_of(variant).items())
        distinct.setdefault(repr(key), variant)
    return list(distinct.values())


def measure_trade(
    costs: Costs,
    scorer: Scorer,
    baseline: Variant,
    variants: Sequence[Variant],
    search: PrecisionSearch | None,
) -> list[dict[str, Any]]:
    """A row for each variant, as the run's summary holds it. The first is the recipe's."""
    session = costs.session
    session.progress.stage("timing each precision")
    others = [variant for variant in variants if variant.knobs != baseline.knobs]
    seconds = min(costs.timing * (len(others) + 1), max(0.0, session.left) / 3)
    schedule = Schedule("trade", seconds)
    first, *results = benchmark(session, scorer.workload, costs.info, [baseline, *others], schedule)
    session.progress.stage("scoring each precision")
    rows = []
    for variant in variants:
        result = results[others.index(variant)] if variant in others else first
        row: dict[str, Any] = {
            "lossy": needing(variant.knobs, costs.info, LOSSY),
            "exceptions": exceptions_of(variant),
            "in_recipe": variant is variants[0],
            "baseline": first.id,
            "result": result.id,
        }
        if result.status == "ok":
            row |= _weigh_and_score(scorer, variant, search)
        rows.append(row)
    return rows


def _weigh_and_score(
    scorer: Scorer, variant: Variant, search: PrecisionSearch | None
) -> dict[str, Any]:
    session = scorer.session
    score = search.score_of(variant) if search else None
    figures: dict[str, Any] = {"score": asdict(score)} if score else {}
    try:
        with session.worker_with(scorer.workload, variant) as process:
            weights = session.call(process, InspectWeights())
            figures |= {"weight_bytes": weights.size, "layers": len(weights.precisions)}
            if score is None:
                figures["score"] = asdict(scorer.score(process, scorer.split()[1]))
    except Failure as failure:
        logger.info("%s could not be scored: %s", format_knobs(variant.knobs), failure.reason)
        figures["problem"] = failure.reason
    return figures
