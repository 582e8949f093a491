from pathlib import Path
from typing import Annotated, Any

from torchmedic.cli import options
from torchmedic.cli.options import flag
from torchmedic.core.records import Run


@options.measuring()
def command(
    target: options.Target,
    inputs: options.Inputs = None,
    goal: Annotated[str, flag("--goal", "GOAL", "latency (the default) or memory.")] = "latency",
    max_memory: Annotated[
        str | None, flag("--max-memory", "SIZE", "The most resident memory the recipe may need.")
    ] = None,
    allow: Annotated[
        list[str] | None, flag("--allow", "WHAT", "Also consider: lossy, pad, runtime.")
    ] = None,
    tolerance: options.Tolerance = 2e-2,
    recipe: Annotated[
        Path, flag("--recipe", "FILE", "Where to write the recipe. Default: torchmedic.toml.")
    ] = Path("torchmedic.toml"),
    **shared: Any,
) -> Run:
    """Make a model faster or leaner, prove it, and write a recipe.

    Without --budget it takes up to about three minutes.
    """
    from torchmedic.engine.doctor import doctor

    return doctor(
        target,
        inputs or (),
        goal=goal,
        max_memory=max_memory,
        allow=allow or (),
        tolerance=tolerance,
        recipe=recipe,
        **shared,
    )
