"""Tells the user's command after `--` from an ordinary target there."""

import re
import shlex
import shutil
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from torchmedic.core.errors import TorchmedicError
from torchmedic.workloads.workload import SAVED_MODELS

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
        self._refuse_python_as_target(args[:end])
        words = args[end + 1 :]
        if not _is_command(words):
            return super().parse_args(ctx, args)
        rest = super().parse_args(ctx, [*args[: end + 1], shlex.join(words)])
        ctx.params[self.params[0].name] = words
        return rest

    def _refuse_python_as_target(self, args: list[str]) -> None:
        """Forgetting the `--` is the likeliest mistake, and click's message does not say so."""
        valued = [each for each in self.params if not getattr(each, "is_flag", False)]
        takes_value = {flag for each in valued for flag in each.opts}
        for place, word in enumerate(args):
            is_value = place > 0 and args[place - 1] in takes_value
            if not is_value and re.fullmatch(r"python[\d.]*", Path(word).name):
                mended = ["torchmedic", str(self.name), *args[:place], "--", *args[place:]]
                raise TorchmedicError(
                    "your own command must come after --", f"write: {shlex.join(mended)}"
                )


class Runs(TakesCommand):
    """All words after `--` are the command, and a word before it is the recipe."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        self._refuse_python_as_target(args[:end])
        rest = TyperCommand.parse_args(self, ctx, args[:end])
        if not args[end + 1 :] or ctx.params["words"]:
            raise TorchmedicError(
                "run takes at most one recipe, and your own command after --",
                "write it like: torchmedic run -- python predict.py",
            )
        ctx.params["words"] = args[end + 1 :]
        return rest
