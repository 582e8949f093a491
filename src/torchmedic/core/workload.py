"""What a worker is asked to run: a target and its requests, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

TARGET_FORMS = "file.py:name, package.module:name, torchvision:NAME, timm:NAME, hf:NAME or demo"


@dataclass(frozen=True)
class Workload:
    """A target and the requests that it gets.

    `inputs` are `--input` texts. `log` replaces their ranges with listed requests, each of which
    has one shape per input. `params` are keyword arguments of the target's function. With `raw`, a
    layout is set as users set it, on the model and its input, and the output is left as it comes.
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

    @property
    def name(self) -> str:
        return self.label or self.target
