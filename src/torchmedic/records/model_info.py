"""What the parent knows of a workload after one worker has looked at it."""

from dataclasses import dataclass, field

from torchmedic.records.run import Layers


def is_generating(method: str) -> bool:
    return "generate" in method


@dataclass(frozen=True)
class ModelInfo:
    structure: str = ""
    # As a recipe of format 1 has it.
    structure_without_dtypes: str = ""
    torch: str = ""
    inputs: list[str] = field(default_factory=list)
    # Those that the requests enter the model by. `inputs` are their arguments.
    methods: list[str] = field(default_factory=lambda: ["forward"])
    varying: bool = False
    dtype: str = "float32"
    threads: int = 1
    # As in the workload.
    callers: int = 1
    at_once: int = 1
    train: bool = False
    # Seconds for one request of typical size, and to build the model: for planning only.
    latency: float = 0.0
    build_time: float = 0.0
    # The mean request's size over the typical one's, which a long tail sets well apart.
    mean_share: float = 1.0
    rss: int = 0
    # How many modules of each class ran, and the bytes of the largest input that one of them got.
    kinds: dict[str, int] = field(default_factory=dict)
    largest_input: int = 0
    # The third dimension of the first input in that request.
    typical_rows: int = 0
    # The most elements that one conv needs as a matrix, as the reference computes it.
    largest_unfolded: int = 0
    random: bool = False
    narrow_dtypes: list[str] = field(default_factory=list)
    # The order of its outputs' dimensions, for training and runtimes, which have no trace of it.
    layers: Layers = field(default_factory=dict)
    preload: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def mean_latency(self) -> float:
        return self.latency * self.mean_share

    @property
    def generates(self) -> bool:
        return any(map(is_generating, self.methods))

    def has(self, *kinds: str) -> bool:
        return any(kind in self.kinds for kind in kinds)
