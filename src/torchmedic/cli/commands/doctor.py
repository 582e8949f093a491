from pathlib import Path
from typing import Annotated

from torchmedic.cli import options
from torchmedic.cli.options import flag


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
    json: options.Json = None,
    threads: options.Threads = None,
    seed: options.Seed = 0,
    budget: options.Budget = None,
    timeout: options.Timeout = None,
    kill_memory: options.KillMemory = None,
    requests: options.Requests = 300,
) -> None:
    """Make a model faster or leaner, prove it, and write a recipe.

    Without --budget it takes up to about three minutes.
    """
    from torchmedic.cli.progress import progress
    from torchmedic.engine.doctor import doctor
    from torchmedic.report.terminal import show
    from torchmedic.report.view import view_of

    with progress() as listener:
        run = doctor(
            target,
            inputs or (),
            goal=goal,
            max_memory=max_memory,
            allow=allow or (),
            tolerance=tolerance,
            recipe=recipe,
            json=json,
            threads=threads,
            seed=seed,
            budget=budget,
            timeout=timeout,
            kill_memory=kill_memory,
            requests=requests,
            _progress=listener,
        )
    show(view_of(run))
