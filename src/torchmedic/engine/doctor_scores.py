"""The doctor's scores from start to end: their time, their place in the run and in the recipe."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from torchmedic.catalog.knobs import LOSSY, needing
from torchmedic.core.errors import TorchmedicError
from torchmedic.engine.measure.interleave import benchmark
from torchmedic.engine.measure.schedule import Schedule
from torchmedic.engine.processes.process import Failure
from torchmedic.engine.score.exceptions import exceptions_of, with_exceptions
from torchmedic.engine.score.precision_search import PrecisionSearch
from torchmedic.engine.score.scorer import Scorer, scorer_for, suggested_scorer
from torchmedic.engine.search.budget import Costs
from torchmedic.engine.search.space import changed
from torchmedic.records.protocol.score import InspectWeights
from torchmedic.records.run import Knobs, Variant, format_knobs
from torchmedic.records.scores import MinScore, format_score
from torchmedic.workloads.workload import Workload

logger = logging.getLogger(__name__)

# The references of the real calls take this share of a --budget, or without one these seconds.
# The scores that follow take about five times as long.
_REFERENCE_SHARE, _MOST_REFERENCE_SECONDS = 1 / 12, 90.0
# Scores that only inform get this share of that.
_SUGGESTION_SHARE = 1 / 4


class DoctorScores:
    """`changes` are the lossy ones that the user has allowed."""

    def __init__(self, costs: Costs, scorer: Scorer, changes: Sequence[Knobs]) -> None:
        self.costs, self.scorer, self.changes = costs, scorer, changes
        self.search = None
        if scorer.min_score is not None:
            self.search = PrecisionSearch(scorer, costs.info, scorer.min_score)
        self.summary = scorer.describe() | {"dtype": costs.info.dtype, "changes": list(changes)}
        costs.session.run.summary["scoring"] = self.summary
        # Seconds after the search: for the held-out score, and for the trade.
        self.finalist_time = costs.fork + scorer.seconds / 2 if self.search else 0.0
        # Each row is scored on half of the calls, at about twice the original's speed.
        rows, each = len(changes) + 2, costs.fork + scorer.seconds / 4
        self.trade_time = costs.searching([{}] * (rows + 1)) + rows * each

    @property
    def wanted_seconds(self) -> float:
        searching = self.search.wanted_seconds if self.search else 0.0
        return searching + self.finalist_time + self.trade_time

    def record(self, held: Variant) -> dict[str, Any]:
        """Put the score of the recipe's variant into the run. Gives its lines of `[verified]`."""
        if self.search is None or not self.search.judges(held):
            if self.search and self.search.unsettled:
                self.summary["unsettled"] = asdict(self.search.unsettled)
            return {}
        score = self.search.score_of(held)
        assert score is not None
        self.summary |= {"score": asdict(score), "refused": self.search.refused}
        # The variant has its layers in the model's order, and the fit has the most harmful first.
        exceptions, fitted = exceptions_of(held), self.search.fitted.get(self.search.setting(held))
        self.summary["exceptions"] = fitted if fitted == exceptions else exceptions
        return {
            "metric": self.scorer.metric,
            "min_score": self.search.min_score,
            "score": float(format_score(score.mean)),
            "samples": score.samples,
        }

    def measure_trade(self, baseline: Variant, exact: Variant, held: Variant) -> None:
        """Time and score each precision side by side. The first row is the recipe's."""
        session, info = self.costs.session, self.costs.info
        self.summary["exact"] = vars(exact)
        if session.left <= 0:
            session.run.notes.append("No time was left to compare the precisions side by side.")
            return
        session.progress.stage("timing each precision")
        variants = self._variants(exact, held)
        timed = [baseline, *(variant for variant in variants if variant.knobs != baseline.knobs)]
        schedule = Schedule("trade", min(self.costs.timing * len(timed), max(0, session.left) / 3))
        results = benchmark(session, self.scorer.workload, info, timed, schedule)
        session.progress.stage("scoring each precision")
        rows = []
        for variant in variants:
            result = results[timed.index(variant) if variant in timed else 0]
            row = {
                "lossy": needing(variant.knobs, info, LOSSY),
                "exceptions": exceptions_of(variant),
                "in_recipe": variant is variants[0],
                "baseline": results[0].id,
                "result": result.id,
            }
            rows.append(row | (self._weigh_and_score(variant) if result.status == "ok" else {}))
        self.summary["trade"] = rows

    def _variants(self, exact: Variant, held: Variant) -> list[Variant]:
        """The recipe's own variant, the best exact one, and each lossy change as it was tried."""
        variants = [held, exact]
        for change in self.changes:
            variant = held if change.items() <= held.knobs.items() else changed(exact, change)
            variants.append(with_exceptions(variant, {}))
            if self.search and (exceptions := self.search.fitted.get(self.search.setting(variant))):
                variants.append(with_exceptions(variant, exceptions))
        distinct: dict[str, Variant] = {}
        for variant in variants:
            key = sorted(variant.knobs.items()), sorted(exceptions_of(variant).items())
            distinct.setdefault(repr(key), variant)
        return list(distinct.values())

    def _weigh_and_score(self, variant: Variant) -> dict[str, Any]:
        session, scorer = self.costs.session, self.scorer
        score = self.search.score_of(variant) if self.search else None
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


def plan_scores(
    costs: Costs, workload: Workload, changes: Sequence[Knobs], wanted: MinScore | None
) -> DoctorScores | None:
    """If no score is `wanted`, a metric that suits the model is looked for, to inform the user."""
    if workload.train:
        if wanted:
            message = f"--metric scores a model's answers, and {workload.name} is being trained"
            raise TorchmedicError(message, "leave out --metric and --min-score")
        return None
    session, budget = costs.session, costs.session.settings.budget
    seconds = _REFERENCE_SHARE * budget if budget else _MOST_REFERENCE_SECONDS
    if wanted:
        return DoctorScores(costs, scorer_for(session, workload, wanted, seconds), changes)
    scorer = suggested_scorer(session, workload, _SUGGESTION_SHARE * seconds) if changes else None
    return DoctorScores(costs, scorer, changes) if scorer else None
