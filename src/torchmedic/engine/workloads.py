"""The workload that a command line names."""

from collections.abc import Sequence
from pathlib import Path

from torchmedic.core.errors import TorchmedicError
from torchmedic.core.files import existing_file
from torchmedic.core.shapes import parse_input
from torchmedic.core.workload import TARGET_FORMS, Workload
from torchmedic.engine.settings import Settings


def user_workload(target: str, inputs: Sequence[str], settings: Settings) -> Workload:
    """Checked as far as it can be without a worker."""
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
    return Workload(target, [str(spec) for spec in specs], seed=settings.seed)
