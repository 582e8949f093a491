from pathlib import Path
from typing import Annotated

import typer


def command(
    recipe: Annotated[Path, typer.Argument(metavar="RECIPE")],
    words: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
) -> None:
    """Run a command under a recipe: its process settings, and its models rewritten.

    Models are rewritten if the recipe was made from a command, by doctor -- COMMAND.
    """
    from torchmedic.commands.run import run

    run(recipe, words)
