"""Take each chosen knob out in turn, to see what it gives. One that gives nothing stays out."""

import logging

from torchmedic.catalog.knobs import get_knob
from torchmedic.engine.search.state import SearchState, Step
from torchmedic.records import noise

logger = logging.getLogger(__name__)

# One knob gives less than all of them did, so it takes longer to tell from noise.
_EFFORT = 2


def ablation_time(state: SearchState, knobs: int) -> float:
    """The least that one round of ablating this many knobs takes."""
    return (knobs + 1) * state.cost({}) if knobs > 1 else 0


def ablate(state: SearchState) -> None:
    """Ends with each knob's contribution to just the knobs that stay, if there is time for that."""
    # A knob that has shown its worth is not put at the mercy of noise again.
    useful: set[str] = set()
    while len(names := list(state.chosen())) > 1 and not state.contributions:
        if state.left() < ablation_time(state, len(names)) / 2:
            logger.info("no time is left to measure what each knob gives")
            return
        state.session.progress.stage("measuring what each knob gives")
        gains = dict(zip(names, _gains(state, [[name] for name in names]), strict=True))
        for name, gain in gains.items():
            logger.info("%s adds %s", name, gain.timing if gain else "what the others need")
        idle = {name: gain for name, gain in gains.items() if gain and _is_idle(state, gain)}
        idle = {name: gain for name, gain in idle.items() if name not in useful}
        useful |= gains.keys() - idle.keys()
        if idle:
            _drop(state, idle)
        else:
            state.contributions = [
                {"knob": name} | gain.figures() for name, gain in gains.items() if gain
            ]
            return


def _gains(state: SearchState, groups: list[list[str]]) -> list[Step | None]:
    """What each group of knobs adds to the rest. None where the rest fails without it."""
    best, rests = state.measure([state.best.without(*group) for group in groups], _EFFORT)
    return [state.step(rest, best) for rest in rests]


def _is_idle(state: SearchState, gain: Step) -> bool:
    headroom = state.speedup / gain.timing.speedup
    return not state.improves(gain, noise.may_be_useful, headroom)


def _drop(state: SearchState, idle: dict[str, Step]) -> None:
    """Drop the least useful knob, and more only as far as that costs nothing in all.

    Gains that are too small to see singly add up, and two knobs that cure the same ill each look
    idle. The order does not rest on noise, so the same one of those two goes in every run.
    """

    def usefulness(name: str) -> tuple[bool, int]:
        return not noise.costs_time(idle[name].timing), get_knob(name).promise

    # One knob always stays, for the confirmation to judge.
    names = sorted(idle, key=usefulness)[: len(state.chosen()) - 1]
    dropped, gain = names[:1], idle[names[0]]
    groups = [names[:count] for count in range(2, len(names) + 1)]
    if groups and state.left() > ablation_time(state, len(names)) / 2:
        for group, together in zip(groups, _gains(state, groups), strict=True):
            if together is None or not _is_idle(state, together):
                break
            dropped, gain = group, together
    for name in dropped:
        change = {name: state.best.knobs[name]}
        state.reject(change, "redundant", "adds nothing measurable to the rest", idle[name].timing)
    state.move_to(state.best.without(*dropped), 1 / gain.timing.speedup)
