"""When a benchmark of the search may drop a contender, end early, or go on for longer."""

from torchmedic.engine.measure.contenders import Contender
from torchmedic.engine.measure.schedule import MIN_ROUNDS
from torchmedic.records import noise
from torchmedic.records.run import Comparison

# A benchmark goes on for up to this many times its seconds while a likely winner is undecided.
PATIENCE = 2.0
# With this many rounds, the middle half of the blocks gives an interval to trust.
_ROUNDS_TO_TRUST = 8
# A benchmark ends early only after this many, since its estimates also rank the winners.
_ROUNDS_TO_END = 16
# A busy machine may hold a worker up for this long, so less proves nothing against it.
_LONGEST_STALL = 0.3
# Before MIN_ROUNDS, only a contender that is this many times slower is dropped.
_OBVIOUS_SLOWDOWN = 4


def is_due(rounds: int) -> bool:
    """Whether to look at the figures after this round. A look takes about as long as a block."""
    return rounds <= _ROUNDS_TO_TRUST or rounds % _ROUNDS_TO_TRUST == 0


def is_hopeless(timing: Comparison, rounds: int, contender: Contender) -> bool:
    at_best = timing.high or timing.speedup
    if rounds < MIN_ROUNDS:
        may_have_stalled = contender.launches[-1].total.seconds < _LONGEST_STALL
        return not may_have_stalled and at_best < 1 / _OBVIOUS_SLOWDOWN
    # A few requests do not speak for varying sizes, and growth shows only over many.
    if rounds < _ROUNDS_TO_TRUST or contender.info.varying or contender.schedule.replay:
        return at_best < 1 / noise.BEYOND_LUCK
    return timing.verdict == "slower"


def is_clear(timings: list[Comparison], rounds: int, baseline: Contender) -> bool:
    if rounds < _ROUNDS_TO_END or baseline.schedule.replay:
        return False
    return all(timing.verdict != "inconclusive" for timing in timings)


def deserves_more_time(timings: list[Comparison]) -> bool:
    """Whether an estimate is outside the margin, either way, and its interval not yet."""
    return any(
        noise.may_be_faster(timing) or noise.may_be_faster(timing.reversed())
        for timing in timings
        if timing.verdict == "inconclusive"
    )
