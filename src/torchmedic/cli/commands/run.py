import os
import signal
from pathlib import Path
from typing import Annotated

import typer

from torchmedic.core.errors import TorchmedicError


def command(
    recipe: Annotated[Path, typer.Argument(metavar="RECIPE")],
    words: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
) -> None:
    """Run a command under a recipe's allocator, huge pages, caches and threads."""
    from torchmedic.catalog.knobs import environment
    from torchmedic.catalog.recipe import load_recipe
    from torchmedic.core.machine import require_posix

    require_posix("torchmedic run")
    variables = environment(load_recipe(recipe).variant.knobs, os.environ)
    # Python ignores these two, and an ignored signal would stay so in the command.
    for name in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(name, signal.SIG_DFL)
    try:
        os.execvpe(words[0], words, os.environ | variables)
    except (OSError, ValueError) as error:
        raise TorchmedicError(
            f"cannot run {words[0]!r}: {getattr(error, 'strerror', error)}",
            f"write it like: torchmedic run {recipe} -- python serve.py",
        ) from None
