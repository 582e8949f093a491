"""What watching a model shows. It explains figures, and is never the source of a speed-up."""

from dataclasses import dataclass, field, replace
from typing import Any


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
    # Counts of float values: all, and the subnormal ones among them.
    weights: int = 0
    subnormal_weights: int = 0
    outputs: int = 0
    subnormal_outputs: int = 0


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
    seconds_per_fault: float = 0.0
    reorders: int = 0
    reorder_share: float = 0.0
    # Each module that ends the channels-last layout before a conv, and the seconds to restore it.
    drops: dict[str, float] = field(default_factory=dict)
    weight_bytes: int = 0
    activation_bytes: int = 0
    activation_module: str = ""
    # The rest is present only where it applies. The worker function of each name lists its keys.
    kept: dict[str, Any] | None = None
    churn: dict[str, Any] | None = None
    training: dict[str, Any] | None = None
    sparse: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Observation":
        return replace(cls(**data), layers=[LayerProfile(**row) for row in data["layers"]])
