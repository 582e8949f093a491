from pathlib import Path
from typing import Annotated

import typer

from torchmedic.cli.options import flag
from torchmedic.cli.saved_runs import blaming_damage
from torchmedic.core.extras import require_doctor_extra


def command(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="A file saved with --json.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="A later one of the same command.")],
    fail_slower: Annotated[
        str | None, flag("--fail-slower", "PERCENT", "Exit with 1 if latency rose more: 5%.")
    ] = None,
    fail_memory: Annotated[
        str | None, flag("--fail-memory", "PERCENT", "Exit with 1 if memory rose more: 10%.")
    ] = None,
    format: Annotated[
        str, flag("--format", "FORMAT", "terminal (the default), markdown or html.")
    ] = "terminal",
) -> None:
    """Put two saved runs side by side; a gate for CI.

    A rise that noise can explain is shown, and does not fail the gate.
    """
    require_doctor_extra()
    from torchmedic.records.runfile import load_run
    from torchmedic.report.compare import Limits, compare, parse_limit
    from torchmedic.report.compare_view import view
    from torchmedic.report.formats import parse_format, write

    format = parse_format(format, ("terminal", "markdown", "html"))
    slower = parse_limit(fail_slower, "--fail-slower")
    limits = Limits(slower, parse_limit(fail_memory, "--fail-memory"))
    with blaming_damage(old, new):
        outcome = compare(load_run(old), load_run(new), limits)
        write(view(str(old), str(new), outcome), format)
    raise typer.Exit(int(outcome.fails))
