"""Requests of the accuracy check."""

from dataclasses import dataclass, field
from typing import Literal, TypedDict

from torchmedic.core.faults import Difference, Fault
from torchmedic.records.case import Case
from torchmedic.records.protocol import Request
from torchmedic.records.run import Knobs


@dataclass(frozen=True)
class ProbeInput:
    """Names one input of the check, which every worker can make for itself."""

    # `data` for one of the user's own requests. Else `random`, `flat`, `offset` or `padded`.
    kind: str
    # `small`, `odd`, `typical` or `large`; or `unequal`, with `shapes`.
    size: str = "small"
    # Which of the user's requests it is, where there are several.
    request: int | None = None
    shapes: list[list[int]] | None = None
    # The token id that this model takes for padding, if it is known to have one.
    padding_id: int | None = None

    @property
    def name(self) -> str:
        if self.kind == "data":
            return "your data" if self.request is None else f"request {self.request} of your data"
        if self.shapes:
            shapes = ", ".join("x".join(map(str, shape)) for shape in self.shapes)
            return f"{self.kind} input of {shapes}"
        if self.size == "small" or self.kind == "padded":
            return f"{self.kind} input"
        return f"{self.kind} input of {self.size} size"


@dataclass(frozen=True)
class PlannedProbe:
    input: ProbeInput
    # Its elements over those of a typical request, which is about its share of the time.
    share: float
    # One of the user's requests that is no extreme. Only its whole output is checked.
    ordinary: bool = False


@dataclass(frozen=True)
class ProbePlan:
    # The most important first.
    probes: list[PlannedProbe]
    # How many requests the user gave.
    real_calls: int


class PlanProbes(Request[ProbePlan]):
    """After `Build`: the inputs that are worth checking."""


@dataclass(frozen=True)
class OutputSummary:
    """Enough about one tensor of an output to tell whether comparing it proves anything."""

    floating: bool
    # Whether it has no finite element at a real position.
    empty: bool
    # Whether all its elements are equal.
    uniform: bool
    checksum: str
    # Of floats: the largest magnitude, and a few elements at even distances.
    scale: float = 0.0
    sample: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class OriginalRun:
    # Whether the model drew random numbers, and whether the input has padding.
    random: bool
    padded: bool
    # The shape of each of the workload's inputs; None for one that this call lacks.
    shapes: list[list[int] | None]
    outputs: dict[str, OutputSummary]
    file_size: int


class RunOriginal(Request[OriginalRun]):
    """After `Build`: save at `path` what the user's untouched model gives.

    With `plain`, the plain path stands in, for an input on which the model's own kernels crash.
    """

    probe: ProbeInput
    path: str
    plain: bool = False


# What a second reference says about the user's model:
# - "agrees": the two are equal within rounding;
# - "wrong": a module of the user's model is wrong, so the second reference takes its place;
# - "sensitive": they differ, but only through amplified rounding or through ties;
# - "unfaithful": a copy does not behave as the model does, and so says nothing.
Agreement = Literal["agrees", "wrong", "sensitive", "unfaithful"]


@dataclass(frozen=True)
class SecondReference:
    agreement: Agreement
    # Whether the second reference is the model in float64, and not only the plain path.
    float64: bool = False
    # Where the model loses precision. Looked for only on the user's own requests.
    precision_loss: Fault | None = None


class ConfirmReference(Request[SecondReference]):
    """After `RunOriginal`: compare what it saved with float64, or else with the plain path."""

    probe: ProbeInput
    path: str
    float64: bool


class FindDropout(Request[Fault | None]):
    """After `RunOriginal`: dropout that changes the output although its module is in eval mode."""

    probe: ProbeInput
    path: str


class Strides(TypedDict):
    shape: list[int] | None
    strides: list[int] | None
    layout: str


@dataclass(frozen=True)
class CheckOptions:
    # Check each layer alone, even if the whole output is right.
    layers: bool = True
    # Do that in a graph too, though it has been checked as a whole, and each layer needs its own.
    inside_graphs: bool = True
    # Call the variant twice, and keep the parent told of the module that runs.
    twice: bool = True
    # Whether there is time and memory to run the whole model in float64.
    float64: bool = True
    # Whether the output must also be laid out in memory as the original's is.
    same_layout: bool = False
    # For a lossy variant, the error that the whole output may have.
    tolerance: float | None = None
    # Whether a metric judges its answers in place of that, so that any finite output will do.
    scored: bool = False
    # Name the kernels of wrong layers, and look for wrong layers in a lossy variant too.
    thorough: bool = False


@dataclass(frozen=True)
class TokenReport:
    """What a variant wrote in one call of `generate`, against the original."""

    same_text: bool
    # The next tokens that were chosen, and, where the text differs, how many of them the variant
    # would choose otherwise, given the original's tokens so far.
    positions: int
    flipped: int = 0
    # The most by which the original's logits had preferred its own choice there.
    widest_lead: float = 0.0
    # Whether the call draws its tokens at random, so that no one text is the original's.
    sampled: bool = False


@dataclass(frozen=True)
class OutputReport:
    whole: Difference
    allowed: float
    faults: list[Fault] = field(default_factory=list)
    # Why an output that differs can be called neither right nor wrong.
    undecided: str | None = None
    # Whether the variant is right where the user's own model is not.
    changes_answers: bool = False
    # Whether two calls gave the same bits; None after a single call.
    repeatable: bool | None = None
    strides: dict[str, Strides] = field(default_factory=dict)
    tokens: TokenReport | None = None


class CheckOutputs(Request[OutputReport]):
    """After `Rewrite`: compare the variant with the reference at `path`."""

    probe: ProbeInput
    path: str
    options: CheckOptions


@dataclass(frozen=True)
class GradientReport:
    # The worst module's error; None if no module has a gradient.
    error: float | None
    faults: list[Fault] = field(default_factory=list)
    strides: dict[str, Strides] = field(default_factory=dict)


class CheckGradients(Request[GradientReport]):
    """After `Rewrite`: compare each module's gradients with float64."""

    probe: ProbeInput
    options: CheckOptions


class CaptureCase(Request[Case | None]):
    """After `Rewrite`: the first operator within `module` that fails alone."""

    probe: ProbeInput
    module: str
    backward: bool
    data: str


class AttemptCase(Request[float]):
    """Run a case's script. Gives its error over the allowed error."""

    case: Case
    data: str


@dataclass(frozen=True)
class SweptVariant:
    knobs: Knobs
    grad: bool
    tolerance: float | None


class Sweep(Request[None]):
    """Check the configurations of `range(*seeds)`. The results go out in notes."""

    operator: str
    seeds: list[int]
    seconds: float
    variants: list[SweptVariant]
