from pathlib import Path
from typing import Annotated

import typer

from torchmedic.cli.options import Metric, MinScore, flag


def command(
    recipe: Annotated[Path | None, typer.Argument(metavar="RECIPE", show_default=False)] = None,
    words: Annotated[list[str] | None, typer.Argument(metavar="-- COMMAND")] = None,
    quantize: Annotated[
        str | None,
        flag("--quantize", "PRECISION", "Accept a loss: bfloat16, int8-weights, int8 or int4."),
    ] = None,
    metric: Metric = None,
    min_score: MinScore = None,
    quiet: Annotated[bool, typer.Option("--quiet", help="Print only warnings.")] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Also say why a call is left to torch.")
    ] = False,
) -> None:
    """Run your own command, with its models made faster and their answers checked.

    It needs no recipe. One from the doctor adds process settings and its measured choices.
    TORCHMEDIC=off runs the command untouched.
    """
    from torchmedic.commands.run import run

    run(words or [], recipe, quantize, metric, min_score, quiet, verbose)
