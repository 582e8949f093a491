"""What a run holds. The field names are those of the run file."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torchmedic.records.summary import Knobs as Knobs
from torchmedic.records.summary import Summary
from torchmedic.records.summary import Value as Value

Layers = dict[str, dict[str, Any]]
Status = Literal["ok", "skipped", "failed", "crashed", "timeout"]
# Why a result's status is not "ok". docs/formats.md explains each.
ReasonCode = Literal[
    "unavailable",
    "error",
    "crashed",
    "timeout",
    "killed",
    "out-of-memory",
    "out-of-budget",
    "not-finished",
]
Verdict = Literal["faster", "slower", "same", "inconclusive"]


def format_knobs(knobs: Knobs) -> str:
    return " ".join(f"{name}={value}" for name, value in knobs.items()) or "baseline"


@dataclass(frozen=True)
class Variant:
    """A set of knob values, with the per-layer hints and exceptions that go with them."""

    knobs: Knobs = field(default_factory=dict)
    layers: Layers = field(default_factory=dict)

    def plus(self, knobs: Knobs) -> "Variant":
        return replace(self, knobs=self.knobs | knobs)

    def without(self, *names: str) -> "Variant":
        return replace(self, knobs={k: v for k, v in self.knobs.items() if k not in names})

    def with_layers(self, layers: Layers) -> "Variant":
        names = self.layers | layers
        merged = {name: self.layers.get(name, {}) | layers.get(name, {}) for name in names}
        return replace(self, layers=merged)


@dataclass(frozen=True)
class Metric:
    """`unit` is s for seconds, B for bytes, and empty for a count or a ratio."""

    value: int | float
    unit: str


@dataclass
class Result:
    """One variant on one workload; for `scan`, one tensor.

    `stage` is the part of the command that made it. Figures of the stage `search` only steered.
    """

    id: str
    workload: str
    params: dict[str, Any] = field(default_factory=dict)
    knobs: Knobs = field(default_factory=dict)
    status: Status = "ok"
    reason: str | None = None
    metrics: dict[str, Metric] = field(default_factory=dict)
    stage: str = ""
    host: str = ""
    samples: dict[str, list[Any]] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    # Text, and not a `ReasonCode`, since a later release may have saved a code of its own.
    reason_code: str | None = None

    def value(self, metric: str) -> float | None:
        return self.metrics[metric].value if metric in self.metrics else None


@dataclass(frozen=True)
class Comparison:
    """The baseline's total time over the candidate's, with its 95% interval.

    `low` and `high` are None where a single block gave no interval. With one launch, the
    interval leaves out how processes differ.
    """

    baseline: str
    candidate: str
    speedup: float = field(metadata={"gt": 0})
    low: float | None
    high: float | None
    verdict: Verdict
    launches: int = field(default=1, metadata={"ge": 1})

    def __str__(self) -> str:
        interval = "no interval" if self.low is None else f"{self.low:.3f} to {self.high:.3f}"
        return f"{self.speedup:.3f}x ({interval}), {self.verdict}"

    def reversed(self) -> "Comparison":
        low, high = (1 / self.high, 1 / self.low) if self.low and self.high else (None, None)
        opposite: dict[Verdict, Verdict] = {"faster": "slower", "slower": "faster"}
        verdict = opposite.get(self.verdict, self.verdict)
        sides = self.candidate, self.baseline
        return Comparison(*sides, 1 / self.speedup, low, high, verdict, self.launches)


@dataclass
class Finding:
    """`module` is a name from `named_modules()`: empty for the root, and None for no module."""

    rule: str
    module: str | None
    knobs: Knobs
    message: str
    evidence: dict[str, Any] = field(default_factory=dict)

    @property
    def priority(self) -> float:
        """The share of the time or of the memory that its cure spares; 1 for a wrong answer."""
        cost = self.evidence.get("cost")
        if not cost or self.evidence.get("wrong"):
            return 1.0
        return float(cost["share"] if cost["bytes"] else self.evidence.get("gain", cost["share"]))


@dataclass
class Run:
    """Everything that one command measured.

    `recipe` names the doctor's knobs and the two results that confirm them.
    """

    command: str
    complete: bool = False
    started: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    machine: dict[str, Any] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    recipe: dict[str, Any] | None = None
    summary: Summary = field(default_factory=Summary)
    notes: list[str] = field(default_factory=list)

    def result(self, id: str) -> Result:
        return next(result for result in self.results if result.id == id)

    def comparison(self, candidate: str) -> Comparison | None:
        return next((c for c in self.comparisons if c.candidate == candidate), None)
