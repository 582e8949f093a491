"""Requests of the accuracy check."""

from dataclasses import dataclass
from typing import Any

from torchmedic.core.case import Case
from torchmedic.core.protocol import Request


@dataclass(frozen=True)
class CountElements(Request[dict[str, Any]]):
    """After `Build`: what the engine needs to plan the probes."""

    handled_in = "verify.accuracy"
    sizes: list[str]


@dataclass(frozen=True)
class SaveReference(Request[dict[str, Any]]):
    """After `Build`: save one probe's reference output at `path`."""

    handled_in = "verify.accuracy"
    kind: str
    size: str
    float64: bool
    path: str


@dataclass(frozen=True)
class CheckOutputs(Request[dict[str, Any]]):
    """After `Rewrite`: compare the variant with the reference of one probe."""

    handled_in = "verify.accuracy"
    probe: dict[str, Any]
    tolerance: float | None
    thorough: bool


@dataclass(frozen=True)
class CheckGradients(Request[dict[str, Any]]):
    """As `CheckOutputs`, for the gradients."""

    handled_in = "verify.accuracy"
    probe: dict[str, Any]
    tolerance: float | None
    thorough: bool


@dataclass(frozen=True)
class CaptureCase(Request[Case | None]):
    """After `Rewrite`: the first operator within `module` that fails alone."""

    handled_in = "verify.cases"
    kind: str
    size: str
    module: str
    backward: bool
    data: str


@dataclass(frozen=True)
class AttemptCase(Request[float]):
    """Run a case's script. Gives its error over the allowed error."""

    handled_in = "verify.cases"
    case: Case
    data: str


@dataclass(frozen=True)
class Sweep(Request[None]):
    """Check the configurations of `range(*seeds)`. The results go out in notes."""

    handled_in = "verify.sweep"
    operator: str
    seeds: list[int]
    seconds: float
    trials: list[dict[str, Any]]
