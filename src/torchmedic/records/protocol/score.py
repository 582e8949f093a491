"""Requests that score a lossy variant on the user's real calls."""

from dataclasses import dataclass

from torchmedic.records.protocol import Request
from torchmedic.records.scores import Sample


@dataclass(frozen=True)
class RealCalls:
    # The numbers of the user's requests. One that repeats an earlier one is left out.
    distinct: list[int]
    # The metric that suits the model's output, if one does.
    suitable_metric: str | None


class ListRealCalls(Request[RealCalls]):
    """After `Build`."""


class SaveReference(Request[list[Sample]]):
    """After `Build`: save at `path` what the metric needs of the original's output.

    Gives the samples of that output against itself.
    """

    metric: str
    request: int
    path: str


class ScoreCall(Request[list[Sample]]):
    """After `Rewrite`: compare the variant with the reference at `path`."""

    metric: str
    request: int
    path: str


class MeasureHarm(Request[list[float]]):
    """After `Rewrite`: for each sample, a smooth measure of how far the variant is off."""

    metric: str
    request: int


@dataclass(frozen=True)
class Weights:
    # The bytes that the variant holds, and the precision of each layer that can have its own.
    size: int
    precisions: dict[str, str]


class InspectWeights(Request[Weights]):
    """After `Rewrite`."""


class SetPrecisions(Request[None]):
    """After `Rewrite`: give these layers these precisions."""

    precisions: dict[str, str]


class FingerprintWeights(Request[str]):
    """After `Build`."""
