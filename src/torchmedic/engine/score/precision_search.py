"""Finds the fewest layers that must be wider for a lossy variant to reach the user's score.

It chooses on one half of the real samples. The other half only passes or refuses a finalist, and
gives the score that is reported.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from torchmedic.catalog.knobs import LOSSY, needing
from torchmedic.core.errors import TorchmedicError
from torchmedic.engine.processes.process import Process
from torchmedic.engine.score.exceptions import exceptions_of, ladder, with_exceptions
from torchmedic.engine.score.ranking import Ranking, Widening
from torchmedic.engine.score.scorer import Scorer
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.protocol.score import SetPrecisions
from torchmedic.records.run import Variant, format_knobs
from torchmedic.records.scores import Score, format_score

logger = logging.getLogger(__name__)

# After a miss, the next try leaves at most this share of the harm, so that few tries are needed.
_MOST_HARM_AFTER_A_MISS = 0.8
# The search stops once it knows the number of steps to within this share.
_RESOLUTION = 0.15
# How many passes over all real calls, at the original's speed, a search takes. Most are over
# half of the calls, and at a multiple of that speed.
_PASSES = 3
# Standard errors: two for the held-out interval, and one since those samples score differently.
_MARGIN = 3


class TooLossy(Exception):
    """No choice of layers was seen to reach the score. The message says what was seen."""


@dataclass
class PrecisionSearch:
    scorer: Scorer
    info: ModelInfo
    min_score: float
    # By lossy setting, such as `quantize=int8`: the exceptions with which it reached the score.
    fitted: dict[str, dict[str, str]] = field(default_factory=dict)
    # Each finalist that passed, with its held-out score, and how many others were refused.
    passed: list[tuple[Variant, Score]] = field(default_factory=list)
    refused: int = 0
    # Of the finalists whose mean was high enough, the score that the fewest samples would settle.
    unsettled: Score | None = None

    def __post_init__(self) -> None:
        self.session = self.scorer.session
        self.choosing, self.held_out = self.scorer.split()
        self.ranking = Ranking(self.scorer, self.choosing)
        if not self.scorer.has_answers(self.choosing):
            raise TorchmedicError(
                f"one sample is too few for --metric {self.scorer.metric}, which chooses on half "
                "of the samples and reports on the rest",
                "give a few hundred different ones",
            )

    @property
    def wanted_seconds(self) -> float:
        """For all the fits of one search."""
        return _PASSES * self.scorer.seconds + self.ranking.wanted_seconds

    def judges(self, variant: Variant) -> bool:
        return bool(needing(variant.knobs, self.info, LOSSY))

    def setting(self, variant: Variant) -> str:
        """Other knobs change only the rounding, which the held-out samples will judge."""
        return format_knobs(needing(variant.knobs, self.info, LOSSY))

    def fit(self, variant: Variant, seconds: float) -> Variant:
        """`variant`, with the exceptions that it needs. May raise `TooLossy` or a `Failure`."""
        setting = self.setting(variant)
        if setting not in self.fitted:
            self.session.progress.stage(f"scoring {setting}")
            narrow = with_exceptions(variant, {})
            with self.session.worker_with(self.scorer.workload, narrow) as process:
                self.fitted[setting] = self._fit(process, ladder(variant.knobs), seconds)
        return with_exceptions(variant, self.fitted[setting])

    def confirm(self, variant: Variant) -> None:
        """Score a finalist on the held-out samples. May raise `TooLossy` or a `Failure`."""
        self.session.progress.stage("scoring the best variant on the held-out samples")
        with self.session.worker_with(self.scorer.workload, variant) as process:
            score = self.scorer.score(process, self.held_out)
        logger.info("%s scores %s on the held-out samples", format_knobs(variant.knobs), score)
        if not score.shows(self.min_score):
            self.refused += 1
            fewest = (self.unsettled and self.unsettled.needed) or math.inf
            if score.mean >= self.min_score and (score.needed or math.inf) < fewest:
                self.unsettled = score
            raise TooLossy(self._shortfall(score, "on the held-out samples"))
        self.passed.append((variant, score))

    def score_of(self, variant: Variant) -> Score | None:
        """The held-out score of a finalist that passed."""
        for passed, score in reversed(self.passed):
            same_setting = self.setting(passed) == self.setting(variant)
            if same_setting and exceptions_of(passed) == exceptions_of(variant):
                return score
        return None

    def widened_further(self, variant: Variant, seconds: float) -> Variant | None:
        """For a finalist that was refused: the same with about half of its loss, if possible."""
        precisions, exceptions = ladder(variant.knobs), exceptions_of(variant)
        if not precisions:
            return None
        with self.session.worker_with(self.scorer.workload, variant) as process:
            steps = self.ranking.steps(process, precisions, seconds)
        harm = self.ranking.harm(precisions[0], exceptions)
        count = _steps_to_leave(steps, self._harm_share(loss_share=0.5) * harm)
        if count == len(steps):
            return None
        self.fitted[self.setting(variant)] = _exceptions(steps[:count])
        return with_exceptions(variant, _exceptions(steps[:count]))

    def _holds(self, score: Score) -> bool:
        return score.mean - _MARGIN * score.standard_error >= self.min_score

    def _shortfall(self, score: Score, where: str) -> str:
        near = "which does not show that it clears" if score.mean >= self.min_score else "under"
        return (
            f"{self.scorer.metric} is {format_score(score.mean)} {where}, "
            f"{near} --min-score {self.min_score:g}"
        )

    def _fit(self, process: Process, precisions: Sequence[str], seconds: float) -> dict[str, str]:
        deadline = self.session.clock() + seconds
        first = self.scorer.score(process, self.choosing)
        logger.info("with no exception, it scores %s", first)
        if self._holds(first):
            return {}
        shortfall = self._shortfall(first, "on the samples chosen on")
        if not precisions:
            raise TooLossy(shortfall)
        steps = self.ranking.steps(process, precisions, seconds)
        narrow = {step.layer: precisions[0] for step in steps}

        # The most steps that are known to be too few, and the fewest that are known to do.
        too_few, enough = 0, len(steps)
        count = self._guess(steps, 0, self.ranking.harm(precisions[0], {}), first)
        while enough - too_few > max(1, _RESOLUTION * enough):
            # Any answer is worth running late for, but a better one is not.
            grace = seconds if enough == len(steps) else 0
            if self.session.clock() > deadline + grace:
                break
            count = count if too_few < count < enough else (too_few + enough) // 2
            self.session.call(process, SetPrecisions(narrow | _exceptions(steps[:count])))
            score = self.scorer.score(process, self.choosing)
            logger.info("after %d of %d steps, it scores %s", count, len(steps), score)
            if self._holds(score):
                enough = count
            else:
                too_few, count = count, self._guess(steps, count, steps[count - 1].harm_left, score)
        if enough == len(steps):
            raise TooLossy(f"{shortfall}, and no choice of wider layers was found to mend that")
        return _exceptions(steps[:enough])

    def _harm_share(self, loss_share: float) -> float:
        """Harm is a squared error. A cosine falls as that does, and flips go as its root."""
        return loss_share**2 if self.scorer.is_share else loss_share

    def _guess(self, steps: Sequence[Widening], taken: int, harm: float, score: Score) -> int:
        """How many steps it may take, if `harm` is left after those `taken`, and gave `score`."""
        loss = self.scorer.perfect - score.mean + _MARGIN * score.standard_error
        share = (self.scorer.perfect - self.min_score) / loss if loss > 0 else 0
        share = min(self._harm_share(share), _MOST_HARM_AFTER_A_MISS)
        return max(taken + 1, _steps_to_leave(steps, share * harm))


def _steps_to_leave(steps: Sequence[Widening], harm: float) -> int:
    return next((n for n, step in enumerate(steps, 1) if step.harm_left <= harm), len(steps))


def _exceptions(steps: Sequence[Widening]) -> dict[str, str]:
    """The most harmful layer first. A layer's later step takes the place of its earlier one."""
    return {step.layer: step.precision for step in steps}
