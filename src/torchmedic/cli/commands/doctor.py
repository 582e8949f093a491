from pathlib import Path
from typing import Annotated, Any

import typer

from torchmedic.cli import options
from torchmedic.cli.options import flag
from torchmedic.records.run import Run
from torchmedic.records.scores import DEFAULT_TOLERANCE


@options.measuring()
def command(
    target: options.Target,
    inputs: options.Inputs = None,
    goal: Annotated[
        str, flag("--goal", "GOAL", "latency (the default), memory or throughput.")
    ] = "latency",
    max_memory: Annotated[
        str | None, flag("--max-memory", "SIZE", "The most resident memory the recipe may need.")
    ] = None,
    max_latency: Annotated[
        str | None, flag("--max-latency", "TIME", "The most that p99 latency may be, such as 50ms.")
    ] = None,
    workers: Annotated[
        int | None, flag("--workers", "N", "Diagnose N worker processes that serve at once.")
    ] = None,
    allow: Annotated[
        list[str] | None, flag("--allow", "WHAT", "Also consider: lossy, pad, runtime.")
    ] = None,
    tolerance: options.Tolerance = None,
    metric: options.Metric = None,
    min_score: options.MinScore = None,
    train: Annotated[
        bool, typer.Option("--train", help="Tune a training step: forward and backward.")
    ] = False,
    rerun: Annotated[
        bool | None,
        typer.Option(
            "--rerun/--no-rerun",
            help="Run the command again, to time it whole. Default: ask on a terminal.",
        ),
    ] = None,
    recipe: Annotated[
        Path, flag("--recipe", "FILE", "Where to write the recipe. Default: torchmedic.toml.")
    ] = Path("torchmedic.toml"),
    trace: Annotated[
        Path | None, flag("--trace", "FILE", "Write a Chrome trace of a request, before and after.")
    ] = None,
    **shared: Any,
) -> Run:
    """Make a program or a model faster or leaner, check it, and write a recipe.

    Without --budget it takes up to 3 minutes, and for a slow model up to 20.
    """
    from torchmedic.commands.doctor import doctor

    return doctor(
        target,
        inputs or (),
        goal=goal,
        max_memory=max_memory,
        max_latency=max_latency,
        workers=workers,
        allow=allow or (),
        tolerance=DEFAULT_TOLERANCE if tolerance is None else tolerance,
        metric=metric,
        min_score=min_score,
        train=train,
        rerun=rerun,
        recipe=recipe,
        trace=trace,
        **shared,
    )
