"""What a run holds. The field names are those of the run file."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

Value = str | int
Knobs = dict[str, Value]
Layers = dict[str, dict[str, Any]]
Status = Literal["ok", "skipped", "failed", "crashed", "timeout"]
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
    value: float
    unit: str


@dataclass
class Result:
    """One variant on one workload."""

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

    def value(self, metric: str) -> float | None:
        return self.metrics[metric].value if metric in self.metrics else None


@dataclass(frozen=True)
class Comparison:
    """The baseline's total time over the candidate's, with its 95% interval.

    `low` and `high` are None where a single block gave no interval.
    """

    baseline: str
    candidate: str
    speedup: float
    low: float | None
    high: float | None
    verdict: Verdict
    launches: int = 1

    def reversed(self) -> "Comparison":
        low, high = (1 / self.high, 1 / self.low) if self.low and self.high else (None, None)
        opposite: dict[Verdict, Verdict] = {"faster": "slower", "slower": "faster"}
        verdict = opposite.get(self.verdict, self.verdict)
        sides = self.candidate, self.baseline
        return Comparison(*sides, 1 / self.speedup, low, high, verdict, self.launches)


@dataclass
class Finding:
    rule: str
    module: str | None
    knobs: Knobs
    message: str
    evidence: dict[str, Any] = field(default_factory=dict)


@dataclass
class Run:
    """Everything that one command measured.

    `summary` holds what the command concluded, under keys of its own. `recipe` names the
    doctor's knobs and the two results that confirm them.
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
    summary: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def result(self, id: str) -> Result:
        return next(result for result in self.results if result.id == id)

    def comparison(self, candidate: str) -> Comparison | None:
        return next((c for c in self.comparisons if c.candidate == candidate), None)
