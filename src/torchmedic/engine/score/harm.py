"""Ranks layers by the harm that a narrow type does them, and orders the steps that widen them.

A layer's harm is how far the output moves when that layer alone is narrow. Rounding errors are
about independent, so the harms of several layers add up.
"""

import bisect
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

# By a layer's name.
Harms = dict[str, float]

# A wider type that leaves more of a layer's harm than this is passed over for the next.
_MOST_HARM_LEFT = 0.5
# In place of no harm, so that a group of harmless layers still has proportions.
_TINY = 1e-30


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
