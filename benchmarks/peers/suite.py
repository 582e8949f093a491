"""What the benchmark compares, and where its stages keep their files."""

from dataclasses import dataclass, field
from pathlib import Path

from torchmedic.workloads.heights import long_tailed_heights
from torchmedic.workloads.workload import Workload

PEERS = ("eager", "torch.compile", "ONNX Runtime", "OpenVINO", "ncnn")
OURS = "torchmedic"
OURS_FOR_MEMORY = "torchmedic --goal memory"
OWN_MODELS = Path(__file__).with_name("models.py")


@dataclass(frozen=True)
class Model:
    name: str
    title: str
    target: str
    inputs: list[str] = field(default_factory=list)
    # Where shapes vary: the number of requests, and their shapes unless those are drawn.
    requests: int | None = None
    log: list = field(default_factory=list)
    call: str = "forward"
    peers: tuple[str, ...] = PEERS
    # Whether to compare memory, and the recipe of `--goal memory`, too.
    about_memory: bool = False
    # The speed that is aimed at, as a multiple of the fastest peer's.
    aim: float | None = None

    @property
    def workload(self) -> Workload:
        return Workload(self.target, self.inputs, call=self.call)

    @property
    def goals(self) -> dict[str, str]:
        """The doctor's goal for each of torchmedic's rows."""
        return {OURS: "latency"} | ({OURS_FOR_MEMORY: "memory"} if self.about_memory else {})


MODELS = [
    Model(
        "resnet34-trunk",
        "ResNet-34 trunk",
        "resnet34-trunk",
        requests=50,
        log=[[(1, 3, height, 320)] for height in long_tailed_heights(50)],
        about_memory=True,
        aim=1.35,
    ),
    Model("unet", "U-Net", f"{OWN_MODELS}:unet", ["1x3x96..384/8x128..448/8"], 20, aim=1.2),
    Model("resnet50", "ResNet-50", "torchvision:resnet50", aim=1.15),
    Model("mobilenet_v2", "MobileNetV2", "torchvision:mobilenet_v2", aim=1.1),
    # pnnx leaves operators in its graph that ncnn does not have.
    Model(
        "minilm",
        "MiniLM-L6",
        "hf:sentence-transformers/all-MiniLM-L6-v2",
        peers=tuple(peer for peer in PEERS if peer != "ncnn"),
        aim=1.0,
    ),
    # A loop of decoding steps cannot be exported.
    Model(
        "smollm2",
        "SmolLM2 generate",
        f"{OWN_MODELS}:smollm2",
        ["input_ids=1x20"],
        call="generate",
        peers=("eager",),
        aim=1.7,
    ),
]


def model_named(name: str) -> Model:
    """One of the suite, or any target whose inputs have one shape."""
    known = {model.name: model for model in MODELS}
    return known.get(name) or Model(name.replace(":", "-").replace("/", "-"), name, name)


class Files:
    """One model's part of the benchmark's folder."""

    def __init__(self, folder: Path, model: Model) -> None:
        self.folder = folder.resolve() / model.name
        self.folder.mkdir(parents=True, exist_ok=True)
        # The model's outputs in float64.
        self.reference = self.folder / "reference.pt"

    def compile_cache(self, threads: int) -> Path:
        return self.folder / f"inductor-{threads}"

    def recipe(self, goal: str, threads: int) -> Path:
        return self.folder / f"{goal}-{threads}.toml"

    def timing(self, threads: int) -> Path:
        return self.folder / f"timing-{threads}.json"
