"""What profiling a model shows. It explains figures, and is never the source of a recipe's gain.

A `line` is `file:number` in the model's own code. It is empty where there is none, as in a plain
`nn.Sequential`. Times are seconds in one request.
"""

from dataclasses import dataclass, field
from typing import Literal

# `python` is the time between operators. `other` does a fixed amount of work for each value, and
# `unknown` does more, by a formula that we lack.
OperatorKind = Literal["product", "copy", "view", "python", "other", "unknown"]


@dataclass(frozen=True)
class LayerProfile:
    """One module's own part of a request, without that of the modules that it calls."""

    module: str
    type: str = ""
    seconds: float = 0.0
    share: float = 0.0
    kernel: str = ""
    gflops: float | None = None
    # Whether `kernel` is a reference or fallback one.
    fallback: bool = False
    faults: float = 0
    # Counts of float values: all that were examined, and the subnormal ones among them.
    weights: int = 0
    subnormal_weights: int = 0
    outputs: int = 0
    subnormal_outputs: int = 0


@dataclass(frozen=True)
class Cure:
    """A change to the user's code, run against the original on the tensors that the original got.

    `speedup` is that of the code which it replaces, and which took `seconds`. `error` is the
    largest difference, relative to the largest value, and `equal` says whether it is rounding.
    """

    change: str
    speedup: float = 1.0
    equal: bool = True
    error: float = 0.0
    seconds: float = 0.0


@dataclass(frozen=True)
class OperatorProfile:
    """All calls of one operator from one line. `module` is where they take longest."""

    operator: str
    line: str = ""
    module: str = ""
    kind: OperatorKind = "other"
    kernel: str = ""
    calls: int = 1
    seconds: float = 0.0
    faults: float = 0
    flops: float = 0
    # The size of its inputs and outputs.
    bytes: float = 0
    # Whether it is a `cat` that extends its own earlier result again and again.
    grows: bool = False
    cure: Cure | None = None


@dataclass(frozen=True)
class Attention:
    """Product, softmax, product, at one line of `modules` modules. `module` is the costliest."""

    module: str
    line: str
    seconds: float
    modules: int = 1
    # Whether these operators are those of nn.MultiheadAttention.
    builtin: bool = False
    cure: Cure | None = None


@dataclass(frozen=True)
class RecomputedWeights:
    """Operators that compute weights from other weights. `module` uses the costliest result."""

    module: str
    line: str
    seconds: float
    modules: int = 1
    # What torch calls the parametrization. Empty where the model's own code does the work.
    method: str = ""


@dataclass(frozen=True)
class Promotion:
    """The operator where narrower floats first become float64, and the time of all that follows."""

    module: str
    line: str
    seconds: float
    operator: str = ""
    # The parameter, buffer or attribute that is float64, if one is to blame.
    source: str = ""
    cure: Cure | None = None


@dataclass(frozen=True)
class TinyOperators:
    """Operators too short to be worth their call. `seconds` includes the Python between them."""

    module: str
    line: str
    seconds: float
    operators: int
    # How often a request runs `line`, and whether those rounds need nothing from each other.
    repeats: int = 1
    independent: bool = False
    cure: Cure | None = None


@dataclass(frozen=True)
class PinnedOutput:
    """An output of `size` bytes that is a view of `held` bytes. `path` is as in `.logits`."""

    module: str
    line: str
    path: str
    size: int
    held: int


@dataclass(frozen=True)
class Padding:
    """The positions of the user's requests that `argument` marks as padding."""

    argument: str
    requests: int
    samples: int
    positions: int
    padded: int
    # With the samples sorted by length into `batches` batches, each cut to its longest.
    batches: int = 1
    padded_when_sorted: int = 0
    cure: Cure | None = None
    # Whether some batches' times were read off a line through the others'.
    estimated: bool = False


@dataclass(frozen=True)
class Leak:
    """Bytes that stay alive for each request, as they still did after `calls` of them."""

    module: str
    attribute: str
    per_request: float
    calls: int


@dataclass(frozen=True)
class KernelBuilds:
    """The kernels that a request of a new shape builds, their time, and its share of the call."""

    kernels: float
    seconds: float
    share: float


@dataclass(frozen=True)
class TrainingMode:
    """The modules that the mode would change, and what a call with gradients would cost."""

    changed: list[str]
    saved_bytes: int = 0
    grad_ratio: float | None = None


@dataclass(frozen=True)
class SparseWeight:
    """`seconds` and `bytes` are by format, for its first `rows` times a matrix of `columns`."""

    module: str
    name: str
    format: str
    density: float
    seconds: dict[str, float]
    bytes: dict[str, int]
    break_even: float | None
    shape: list[int] = field(default_factory=list)
    rows: int = 0
    columns: int = 0
    # CSR's seconds at each density that was timed.
    curve: list[tuple[float, float]] = field(default_factory=list)


@dataclass(frozen=True)
class Observation:
    """One variant on one request, which has `elements` input values and takes `seconds`."""

    layers: list[LayerProfile] = field(default_factory=list)
    seconds: float = 0.0
    elements: int = 1
    threads: int = 1
    dtype: str = "float32"
    # Whether oneDNN has kernels for `dtype` on this CPU.
    native: bool = True
    peak_gflops: float | None = None
    # The bytes that a large copy reads and writes in a second.
    bandwidth: float | None = None
    # How many times as fast as in float32 a large product is, for each narrower type.
    narrow_speedups: dict[str, float] = field(default_factory=dict)
    # How many times longer all work took because other processes shared the cores.
    contention: float = 1.0
    seconds_per_fault: float = 0.0
    reorders: int = 0
    reorder_share: float = 0.0
    # Each module that ends the channels-last layout before a conv, and the seconds to restore it.
    drops: dict[str, float] = field(default_factory=dict)
    weight_bytes: int = 0
    activation_bytes: int = 0
    activation_module: str = ""
    # The costliest first. Their times add up to `seconds`, as those of the layers do.
    operators: list[OperatorProfile] = field(default_factory=list)
    # Under a recipe, why each of these modules runs as the user wrote it.
    unreached: dict[str, str] = field(default_factory=dict)
    # The rest is looked for only in the model as it is, and is present where it applies.
    attention: list[Attention] = field(default_factory=list)
    # A gather and a scatter that together are a sparse product, at the line of the gather.
    messages: OperatorProfile | None = None
    recomputed: list[RecomputedWeights] = field(default_factory=list)
    promotion: Promotion | None = None
    tiny: TinyOperators | None = None
    pinned: PinnedOutput | None = None
    padding: Padding | None = None
    kept: Leak | None = None
    churn: KernelBuilds | None = None
    training: TrainingMode | None = None
    sparse: list[SparseWeight] = field(default_factory=list)

    def least_seconds(self, row: OperatorProfile) -> float:
        """What an operator's arithmetic or its bytes need at this machine's best rates."""
        if not (self.peak_gflops and self.bandwidth):
            return 0.0
        return max(row.flops / self.peak_gflops / 1e9, row.bytes / self.bandwidth)

    def computing_seconds(self, row: OperatorProfile | LayerProfile) -> float:
        """Its time without page faults, and without other processes' turns."""
        return row.seconds / self.contention - row.faults * self.seconds_per_fault

    def slowness(self, row: OperatorProfile) -> float:
        """How many times its least possible time an operator takes, while it computes."""
        least = self.least_seconds(row)
        return self.computing_seconds(row) / least if least else 0.0
