"""Times one call of `generate` step by step. A call of another method writes no tokens."""

import time
from contextlib import nullcontext
from typing import NamedTuple

from torch import nn

from torchmedic.calls.generators import seed_all
from torchmedic.worker.call import Call
from torchmedic.worker.generation import watching_steps


class TimedGeneration(NamedTuple):
    latency: float
    first_token: float
    # The tokens of one sequence. A step gives each sequence of a batch one more.
    tokens: int


def time_generation(model: nn.Module, call: Call, seed: int) -> TimedGeneration:
    """Every variant gets the same `seed` for a request, so that they sample alike."""
    ends: list[float] = []
    seed_all(seed)
    watching = watching_steps(model, lambda logits: ends.append(time.perf_counter()))
    with watching if call.generates else nullcontext():
        start = time.perf_counter()
        call.to(model)
        latency = time.perf_counter() - start
    return TimedGeneration(latency, ends[0] - start if ends else latency, len(ends))
