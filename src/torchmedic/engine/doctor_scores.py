"""The doctor's scores from start to end: their time, their place in the run and in the recipe."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from torchmedic.core.errors import TorchmedicError
from torchmedic.engine import trade
from torchmedic.engine.score.exceptions import exceptions_of
from torchmedic.engine.score.precision_search import PrecisionSearch
from torchmedic.engine.score.scorer import Scorer, scorer_for, suggested_scorer
from torchmedic.engine.search.budget import Costs
from torchmedic.records.run import Knobs, Variant
from torchmedic.records.scores import MinScore, format_score
from torchmedic.workloads.workload import Workload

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
        self.trade_time = trade.trade_time(costs, scorer, changes)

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
        session = self.costs.session
        self.summary["exact"] = vars(exact)
        if session.left <= 0:
            session.run.notes.append("No time was left to compare the precisions side by side.")
            return
        variants = trade.trade_variants(exact, held, self.changes, self.search)
        rows = trade.measure_trade(self.costs, self.scorer, baseline, variants, self.search)
        self.summary["trade"] = rows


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
