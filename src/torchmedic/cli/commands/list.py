from typing import Annotated

import typer

_KINDS = "studies, operators, knobs, rules, metrics or targets. Default: all."


def command(
    kind: Annotated[str | None, typer.Argument(metavar="[KIND]", help=_KINDS)] = None,
) -> None:
    """Show the studies, operators, knobs, rules, metrics and targets."""
    from torchmedic.report.catalogue import catalogue
    from torchmedic.report.terminal import show

    show(catalogue(kind))
