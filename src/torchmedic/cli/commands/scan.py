from pathlib import Path
from typing import Annotated

import typer

from torchmedic.cli.options import flag


def command(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE",
            help="A .safetensors, .pt, .pth, .ckpt, .bin or .npz file, a shard index or a folder.",
        ),
    ],
    flush: Annotated[
        Path | None, flag("--flush", "OUT", "Write a copy with the subnormal values zeroed.")
    ] = None,
    json: Annotated[Path | None, flag("--json", "FILE", "Save every tensor's counts.")] = None,
    html: Annotated[Path | None, flag("--html", "FILE", "Save the report as one page.")] = None,
) -> None:
    """Count the subnormal, NaN and infinite values in a checkpoint.

    It runs no model and no pickled code, and exits with 1 if it finds any.
    """
    from torchmedic.cli.progress import progress
    from torchmedic.commands.scan import scan
    from torchmedic.report.assemble import view_of
    from torchmedic.report.terminal import show

    with progress():
        run = scan(file, flush, json, html)
    show(view_of(run))
    raise typer.Exit(int(bool(run.findings)))
