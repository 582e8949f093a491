"""How an interleaved benchmark is run."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Comparison

# Fewer blocks than this give an interval too wide to steer by.
MIN_ROUNDS = 4
# A call this long sweeps the CPU's caches by itself, so an untimed one before it buys nothing.
LONG_CALL = 0.05


@dataclass(frozen=True)
class Schedule:
    stage: str
    # For the blocks of one launch, all contenders together.
    seconds: float
    # The most launches. Each starts every worker anew.
    launches: int = 1
    # Whether workers are new processes, and not forks of one that has imported torch.
    fresh: bool = False
    # If set, it is a replay: one pass over this many requests, with no untimed call.
    requests: int | None = None
    # Drop contenders that are clearly slower, and end once every verdict is clear. Looking that
    # often favours luck, so the figures may only steer a search.
    early_stopping: bool = False
    # Whether peak memory must include the largest request, even if none was drawn.
    largest: bool = False
    # If set, launches end as soon as this holds for every comparison. The intervals are widened
    # to allow for the repeated looks.
    settled: Callable[[Comparison], bool] | None = None
    # For all launches together, with the time that their workers take to start.
    total_seconds: float = math.inf

    @property
    def replay(self) -> bool:
        return self.requests is not None


def requests_per_caller(info: ModelInfo) -> int:
    """In a block whose calls overlap. Short calls must outlast the waking of their threads."""
    return 1 if info.latency > LONG_CALL else 2


def least_seconds(info: ModelInfo) -> float:
    """What the fewest rounds take for one contender that is as fast as the baseline."""
    calls_in_a_block = 1 if info.latency > LONG_CALL else 3
    if info.at_once > 1:
        calls_in_a_block = info.at_once * requests_per_caller(info)
    return MIN_ROUNDS * calls_in_a_block * info.mean_latency
