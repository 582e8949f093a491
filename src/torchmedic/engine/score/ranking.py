"""Ranks layers by the harm that a narrow type does them, and orders the steps that widen them.

A layer's harm is how far the output moves when that layer alone is narrow. Rounding errors are
about independent, so the harms of several layers add up.
"""

import bisect
import itertools
import logging
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torchmedic.engine.processes.process import Process
from torchmedic.engine.score.scorer import Scorer
from torchmedic.records.protocol.score import InspectWeights, SetPrecisions
from torchmedic.records.scores import Place

logger = logging.getLogger(__name__)

# By a layer's name.
Harms = dict[str, float]

# A wider type that leaves more of a layer's harm than this is passed over for the next.
_MOST_HARM_LEFT = 0.5
# In place of no harm, so that a group of harmless layers still has proportions.
_TINY = 1e-30

# The shares of a fit's time for ranking layers at each precision, from the narrowest on. A third
# precision does so little harm that its total will do.
_SHARES = (0.35, 0.15)
# Harm is measured on a few calls. A classifier's call gives just one number, so it needs several,
# as far as that leaves time for a coarse ranking.
_MOST_CALLS, _FEWEST_POSITIONS, _FEWEST_MEASUREMENTS = 16, 8, 24
# What the budget plans for: about this many calls of the model, and at most these seconds.
_PLANNED_CALLS, _MOST_PLANNED_SECONDS = 1000, 40.0


@dataclass(frozen=True)
class Widening:
    layer: str
    precision: str
    # Of all layers, after this step and those before it.
    harm_left: float


def rank_layers(
    names: Sequence[str],
    measure: Callable[[Sequence[str]], float],
    has_time: Callable[[], bool],
    expected: Harms | None = None,
) -> Harms:
    """`measure` gives the harm of some layers together. `expected` is theirs in another type.

    There may be no time to measure each alone, so the most harmful group is halved again and
    again. The few layers that do most of the harm are thus found first. The layers of a group that
    stays whole share its harm, in the proportions that are expected.
    """
    weights = {name: max(expected[name], _TINY) if expected else 1.0 for name in names}
    # Layers with the same role in each block tend to do like harm, so they start side by side.
    everything = tuple(sorted(names, key=lambda name: (-weights[name], re.sub(r"\d+", "", name))))
    harms = {everything: measure(everything)}
    while (divisible := [group for group in harms if len(group) > 1]) and has_time():
        worst = max(divisible, key=harms.__getitem__)
        del harms[worst]
        running = list(itertools.accumulate(weights[name] for name in worst))
        middle = min(len(worst) - 1, max(1, bisect.bisect_right(running, running[-1] / 2)))
        harms |= {half: measure(half) for half in (worst[:middle], worst[middle:])}
    shares: Harms = {}
    for group, harm in harms.items():
        total = sum(weights[name] for name in group)
        shares |= {name: harm * (weights[name] / total) for name in group}
    return shares


def widenings(harms: Mapping[str, Harms], widest: str) -> list[Widening]:
    """Each step gives a wider type to the layer that then does the most harm.

    `harms` has each narrow precision, the narrowest first. `widest` does no harm.
    """
    ladder = [*harms, widest]
    rungs = dict.fromkeys(harms[ladder[0]], 0)

    def harm_at(name: str, rung: int) -> float:
        return 0.0 if ladder[rung] == widest else harms[ladder[rung]][name]

    steps = []
    while rungs:
        worst = max(rungs, key=lambda name: harm_at(name, rungs[name]))
        before = harm_at(worst, rungs[worst])
        rung = rungs.pop(worst) + 1
        while harm_at(worst, rung) > _MOST_HARM_LEFT * before:
            rung += 1
        if ladder[rung] != widest:
            rungs[worst] = rung
        left = sum(harm_at(name, place) for name, place in rungs.items())
        steps.append(Widening(worst, ladder[rung], left))
    return steps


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
