"""Requests to a worker that profiles, and so is never timed."""

from dataclasses import dataclass

from torchmedic.core.observation import Observation
from torchmedic.core.protocol import Request


@dataclass(frozen=True)
class Profile:
    observation: Observation
    # The module, the start and the seconds of each module's call, in one middling request.
    spans: list[tuple[str, float, float]]


@dataclass(frozen=True)
class Observe(Request[Profile]):
    """After `Rewrite`: profile the variant for about `seconds`."""

    handled_in = "profile.observe"
    seconds: float
    baseline: bool
