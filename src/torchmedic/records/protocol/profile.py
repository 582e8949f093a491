"""Requests to a worker that profiles, and so is never timed."""

from dataclasses import dataclass

from torchmedic.records.observation import Observation
from torchmedic.records.program import Mixing, Replays
from torchmedic.records.protocol import Request
from torchmedic.records.recording import Tool


@dataclass(frozen=True)
class Profile:
    observation: Observation
    # The module, the start and the seconds of each module's call, in one middling request.
    spans: list[tuple[str, float, float]]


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


class TryCures(Request[Replays]):
    """After `Build`: time the changes to a program that its recorded calls can stand in for.

    Each gets about `seconds`. The worker's model is of no use afterwards.
    """

    seconds: float
    # The most calls that could share a batch.
    independent_calls: int
    tools: list[Tool]
    # The class of the optimizer, for a model that trains.
    optimizer: str


class FindMixing(Request[Mixing | None]):
    """After `Rewrite`: does a sample's output depend on the rest of its batch?"""
