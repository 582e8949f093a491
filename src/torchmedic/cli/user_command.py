"""Tells the user's command after `--` from an ordinary target there."""

import shlex
import shutil
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from torchmedic.core.workload import SAVED_MODELS

_ZIP = b"PK"


def _is_command(words: list[str]) -> bool:
    """One word is a command only if it is an executable, and neither ours nor a saved model."""
    from torchmedic.catalog.operators import all_operators
    from torchmedic.catalog.studies import all_studies
    from torchmedic.commands.bench import BUILT_IN_TARGETS

    if len(words) != 1:
        return bool(words)
    [word] = words
    ours = word in (*all_operators(), *all_studies(), *BUILT_IN_TARGETS)
    path = shutil.which(word)
    if ours or path is None or word.endswith((".toml", *SAVED_MODELS)):
        return False
    try:
        with Path(path).open("rb") as file:
            return file.read(len(_ZIP)) != _ZIP
    except OSError:
        return True


class TakesCommand(TyperCommand):
    """The first parameter, which is the target, gets a command as a list of its words."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        words = args[end + 1 :]
        if not _is_command(words):
            return super().parse_args(ctx, args)
        rest = super().parse_args(ctx, [*args[: end + 1], shlex.join(words)])
        ctx.params[self.params[0].name] = words
        return rest
