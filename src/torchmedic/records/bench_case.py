"""One comparison of `bench`, as plain data that any machine can run."""

from dataclasses import dataclass
from typing import Literal

from torchmedic.records.run import Knobs
from torchmedic.workloads.workload import Workload


@dataclass(frozen=True)
class BenchCase:
    """One case of an experiment: variants on one workload. The first is the baseline.

    `method` is `forks` for launches that share one import of torch, `fresh` for launches of their
    own and a memory pass, `replay` for one pass over the workload's log, and `sparse` for
    matrices in place of a model.
    """

    label: str
    workload: Workload
    variants: list[Knobs]
    method: Literal["forks", "fresh", "replay", "sparse"] = "forks"
    # Whether gradients are checked in every variant that can train.
    grad: bool = False
    # Whether the kernel and the operator profile are recorded.
    profile: bool = False
    # Whether a fault that only the flat and offset probes bring out is a mismatch, or a caution.
    strict: bool = True
    launches: int = 5
    # For each variant in each launch.
    seconds: float = 0.2
    # For the reference outputs.
    reference_seconds: float = 15.0

    def launches_within(self, seconds: float, overhead: float) -> int:
        """As many as fit, where each variant's launch costs `overhead` beyond its timed blocks."""
        each = len(self.variants) * (self.seconds + overhead)
        return max(1, int(min(self.launches, 0.8 * seconds / each)))
