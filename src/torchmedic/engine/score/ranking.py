"""Has a worker measure the harm of each layer, in the time that there is."""

import logging
import math
from collections.abc import Mapping, Sequence

from torchmedic.engine.processes.process import Process
from torchmedic.engine.score.harm import Harms, Widening, rank_layers, widenings
from torchmedic.engine.score.scorer import Scorer
from torchmedic.records.protocol.score import InspectWeights, SetPrecisions
from torchmedic.records.scores import Place

logger = logging.getLogger(__name__)

# The shares of a fit's time for ranking layers at each precision, from the narrowest on. A third
# precision does so little harm that its total will do.
_SHARES = (0.35, 0.15)
# Harm is measured on a few calls. A classifier's call gives just one number, so it needs several,
# as far as that leaves time for a coarse ranking.
_MOST_CALLS, _FEWEST_POSITIONS, _FEWEST_MEASUREMENTS = 16, 8, 24
# What the budget plans for: about this many calls of the model, and at most these seconds.
_PLANNED_CALLS, _MOST_PLANNED_SECONDS = 1000, 40.0


class Ranking:
    """`places` are the samples that it may use."""

    def __init__(self, scorer: Scorer, places: Sequence[Place]) -> None:
        self.scorer, self.session, self.places = scorer, scorer.session, places
        self._by_precision: dict[str, Harms] = {}
        self._layers: list[str] = []

    @property
    def wanted_seconds(self) -> float:
        one_call = self.scorer.seconds / len(self.scorer.paths)
        return min(_MOST_PLANNED_SECONDS, _PLANNED_CALLS * one_call)

    def steps(self, process: Process, precisions: Sequence[str], seconds: float) -> list[Widening]:
        """From all layers in the first of `precisions` to all in the last."""
        *narrow, widest = precisions
        layers = list(self.session.call(process, InspectWeights()).precisions)
        if layers != self._layers:  # The accuracy check may have left other layers alone.
            self._layers, self._by_precision = layers, {}
        if missing := [precision for precision in narrow if precision not in self._by_precision]:
            self.session.progress.stage("ranking the layers by the harm that they do")
            places = self._affordable_places(process, _SHARES[0] * seconds)
            shares = dict(zip(narrow, _SHARES, strict=False))
            for precision in missing:
                own_seconds = shares.get(precision, 0) * seconds
                self._rank(process, places, precision, widest, own_seconds)
        return widenings({precision: self._by_precision[precision] for precision in narrow}, widest)

    def harm(self, precision: str, exceptions: Mapping[str, str]) -> float:
        """After `steps`: of all layers in `precision`, but for these."""
        harms = self._by_precision
        chosen = {name: exceptions.get(name, precision) for name in self._layers}
        return sum(harms[own][name] for name, own in chosen.items() if own in harms)

    def _affordable_places(self, process: Process, seconds: float) -> list[Place]:
        """Those of as many calls as leave the time to measure each layer alone."""
        requests = list(dict.fromkeys(place.request for place in self.places))
        first = [place for place in self.places if place.request == requests[0]]
        self.scorer.harm(process, first)  # The first time, the original runs too.
        began = self.session.clock()
        self.scorer.harm(process, first)
        affordable = seconds / max(self.session.clock() - began, 1e-6)
        positions = sum(self.scorer.samples[place].count for place in first)
        fewest = min(_FEWEST_POSITIONS / positions, affordable / _FEWEST_MEASUREMENTS)
        # Halving takes two measurements for each layer.
        calls = math.ceil(min(_MOST_CALLS, max(fewest, affordable / (2 * len(self._layers)))))
        return [place for place in self.places if place.request in requests[: max(1, calls)]]

    def _rank(
        self, process: Process, places: Sequence[Place], precision: str, widest: str, seconds: float
    ) -> None:
        def measure(group: Sequence[str]) -> float:
            wanted = dict.fromkeys(self._layers, widest) | dict.fromkeys(group, precision)
            self.session.call(process, SetPrecisions(wanted))
            return self.scorer.harm(process, places)

        deadline = self.session.clock() + seconds
        latest = next(reversed(self._by_precision.values()), None)
        harms = rank_layers(self._layers, measure, lambda: self.session.clock() < deadline, latest)
        worst = sorted(harms.items(), key=lambda pair: -pair[1])[:5]
        logger.info("harm in %s: %.3g in all, the most %s", precision, sum(harms.values()), worst)
        self._by_precision[precision] = harms
