from pathlib import Path
from typing import Annotated

import typer

from torchmedic.cli.options import flag
from torchmedic.cli.saved_runs import blaming_damage
from torchmedic.core.extras import require_doctor_extra


def command(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A file saved with --json.")],
    format: Annotated[
        str,
        flag(
            "--format", "FORMAT", "terminal (the default), html, markdown, csv, github-benchmark."
        ),
    ] = "terminal",
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Also show the details of the doctor's search.")
    ] = False,
) -> None:
    """Print a saved run again, or in another format."""
    require_doctor_extra()
    from torchmedic.records.runfile import load_run
    from torchmedic.report.assemble import view_of
    from torchmedic.report.formats import parse_format, write

    format = parse_format(format)
    with blaming_damage(run):
        view = view_of(load_run(run))
        write(view.in_detail() if verbose else view, format)
