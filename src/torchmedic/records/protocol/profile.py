"""Requests to a worker that profiles, and so is never timed."""

from dataclasses import dataclass

from torchmedic.records.observation import Observation
from torchmedic.records.protocol import Request


@dataclass(frozen=True)
class Profile:
    observation: Observation
    # The module, the start and the seconds of each module's call, in one middling request.
    spans: list[tuple[str, float, float]]


@dataclass(frozen=True)
class Observe(Request[Profile]):
    """After `Rewrite`: profile for about `seconds`, or for two calls if they take longer.

    With `baseline` it is the user's own model that is profiled, and searched for causes.
    """

    seconds: float
    baseline: bool
    # About what one request takes, to plan with.
    latency: float
    # Whether the mode that the model came in is the user's own choice, and so worth a finding.
    check_mode: bool
