from pathlib import Path
from typing import Any

from torchmedic.cli import options
from torchmedic.cli.options import option, switch
from torchmedic.records.run import Run

_FLAGS = {
    "inputs": options.Inputs,
    "goal": option("--goal", "GOAL", "latency (the default), memory or throughput."),
    "max_memory": option("--max-memory", "SIZE", "The most resident memory the recipe may need."),
    "max_latency": option(
        "--max-latency", "TIME", "The most that p99 latency may be, such as 50ms."
    ),
    "workers": option("--workers", "N", "Diagnose N worker processes that serve at once.", int),
    "allow": option("--allow", "WHAT", "Also consider: lossy, pad, runtime.", list[str]),
    "tolerance": options.Tolerance,
    "metric": options.Metric,
    "min_score": options.MinScore,
    "train": switch("--train", "Tune a training step: forward and backward."),
    "rerun": switch(
        "--rerun/--no-rerun", "Run the command again, to time it whole. Default: ask on a terminal."
    ),
    "recipe": option(
        "--recipe", "FILE", "Where to write the recipe. Default: torchmedic.toml.", Path
    ),
    "trace": option(
        "--trace", "FILE", "Write a Chrome trace of a request, before and after.", Path
    ),
}


@options.measuring({"target": options.Target}, _FLAGS)
def command(**given: Any) -> Run:
    """Make a program or a model faster or leaner, check it, and write a recipe.

    Without --budget it takes up to 2 minutes. A slow model gets what it needs, up to 20.
    """
    from torchmedic.commands.doctor import doctor

    return doctor(**given)
