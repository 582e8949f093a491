"""What a worker is asked to run: a target and its requests, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchmedic.core.errors import TorchmedicError
from torchmedic.core.files import existing_file
from torchmedic.core.shapes import parse_input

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

    @property
    def name(self) -> str:
        return self.label or self.target


def user_workload(target: str, inputs: Sequence[str] = (), seed: int = 0) -> Workload:
    """The workload that a command line names, checked as far as can be without a worker."""
    if not isinstance(target, str):
        raise TorchmedicError(
            f"the target is a {type(target).__name__}, and workers need a name to import",
            f"give {TARGET_FORMS}",
        )
    source, colon, _ = target.rpartition(":")
    if target.endswith(".py"):
        existing_file(Path(target), "target file")
        raise TorchmedicError(
            f"the target {target!r} names no model in the file",
            f"add the model or the function that builds it, such as {target}:build",
        )
    if colon and source.endswith(".py"):
        existing_file(Path(source), "target file")
    specs = [parse_input(text) for text in ([inputs] if isinstance(inputs, str) else inputs)]
    names = [spec.name for spec in specs if spec.name]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise TorchmedicError(f"--input names {repeated[0]!r} twice", "give each argument once")
    return Workload(target, [str(spec) for spec in specs], seed=seed)
