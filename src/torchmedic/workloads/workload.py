"""What a worker is asked to run: a target and its requests, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

TARGET_FORMS = (
    "file.py:name, package.module:name, model.pt2, a TorchScript file, "
    "torchvision:NAME, timm:NAME, hf:NAME or demo"
)
# Tells a worker the private folder of its run, which goes when the run ends.
RUN_FOLDER_VARIABLE = "TORCHMEDIC_RUN_FOLDER"
SAVED_MODELS = (".pt2", ".pt", ".pth", ".ts", ".torchscript", ".ckpt", ".safetensors", ".bin")


def packages_above(file: Path) -> list[Path]:
    """The packages that hold a source file, innermost first."""
    return list(takewhile(lambda folder: (folder / "__init__.py").exists(), file.parents))


def target_file(target: str) -> Path | None:
    """The Python file or the saved model that a target names, whether or not it exists."""
    source = target.rpartition(":")[0]
    if source.endswith(".py"):
        return Path(source)
    if target.partition(":")[0] in ("torchvision", "timm", "hf"):
        return None
    is_path = not source and ("/" in target or "." in target)
    named = target.endswith(".py") or (
        target.endswith(SAVED_MODELS) and ":" not in Path(target).name
    )
    return Path(target) if named or (is_path and Path(target).exists()) else None


@dataclass(frozen=True)
class Workload:
    """A target and the requests that it gets.

    `inputs` are `--input` texts. `log` replaces their ranges with listed requests, each of which
    has one shape per input. `params` are keyword arguments of the target's function. With `raw`, a
    layout is set as users set it, on the model and its input, and the output is left as it comes.

    `data` and `weights` are the files of those flags. `replay` is a log that `core.replay` packed.
    `call` is the method that requests enter the model by.
    """

    target: str
    inputs: Sequence[str] = ()
    log: Sequence[Sequence[Sequence[int]]] = ()
    params: dict[str, Any] = field(default_factory=dict)
    seed: int = 0
    label: str = ""
    raw: bool = False
    # Whether a request is a forward and a backward pass in training mode.
    train: bool = False
    data: str = ""
    weights: str = ""
    replay: str = ""
    call: str = "forward"
    # The threads that call the model, and how many of their calls run at the same time.
    callers: int = 1
    at_once: int = 1

    @property
    def tunes_for_training(self) -> bool:
        """Whether variants are what `apply` makes of a model that trains."""
        return self.train and not self.raw

    @property
    def name(self) -> str:
        return self.label or self.target
