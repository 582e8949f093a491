from pathlib import Path
from typing import Annotated, Any

import typer

from torchmedic.cli import options
from torchmedic.cli.options import flag
from torchmedic.records.run import Run
from torchmedic.records.scores import DEFAULT_TOLERANCE


def _failed(run: Run) -> bool:
    from torchmedic.commands.check import failed

    return failed(run)


@options.measuring(_failed)
def command(
    target: options.Target,
    inputs: options.Inputs = None,
    vary: Annotated[
        list[str] | None,
        flag("--vary", "KNOB=a,b", "Check these values, such as dtype=bfloat16 or isa=avx2."),
    ] = None,
    grad: Annotated[
        bool, typer.Option("--grad", help="Check input and parameter gradients too.")
    ] = False,
    recipe: Annotated[
        Path | None, flag("--recipe", "FILE", "Check this recipe, as after an upgrade.")
    ] = None,
    repro: Annotated[
        Path | None, flag("--repro", "DIR", "Write a minimal script for each finding here.")
    ] = None,
    sweep: Annotated[
        bool,
        typer.Option("--sweep", help="TARGET is an operator: try random configurations for 60s."),
    ] = False,
    tolerance: options.Tolerance = None,
    metric: options.Metric = None,
    min_score: options.MinScore = None,
    **shared: Any,
) -> Run:
    """Do layouts, backends and dtypes give the same outputs and gradients?

    Names the layer that is wrong or crashes, and then exits with status 1.
    """
    from torchmedic.commands.check import check

    own: dict[str, Any] = {"grad": grad, "recipe": recipe, "repro": repro, "sweep": sweep}
    own |= {"metric": metric, "min_score": min_score}
    own["tolerance"] = DEFAULT_TOLERANCE if tolerance is None else tolerance
    return check(target, inputs or (), vary=vary or (), **own, **shared)
