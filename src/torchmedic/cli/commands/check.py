from pathlib import Path
from typing import Any

from torchmedic.cli import options
from torchmedic.cli.options import option, switch
from torchmedic.records.run import Run

_FLAGS = {
    "inputs": options.Inputs,
    "vary": option(
        "--vary", "KNOB=a,b", "Check these values, such as dtype=bfloat16 or isa=avx2.", list[str]
    ),
    "grad": switch("--grad", "Check input and parameter gradients too."),
    "recipe": option("--recipe", "FILE", "Check this recipe, as after an upgrade.", Path),
    "repro": option("--repro", "DIR", "Write a minimal script for each finding here.", Path),
    "sweep": switch("--sweep", "TARGET is an operator: try random configurations for 60s."),
    "tolerance": options.Tolerance,
    "metric": options.Metric,
    "min_score": options.MinScore,
}


def _failed(run: Run) -> bool:
    from torchmedic.commands.check import failed

    return failed(run)


@options.measuring({"target": options.Target}, _FLAGS, _failed)
def command(**given: Any) -> Run:
    """Do layouts, backends and dtypes give the same outputs and gradients?

    Names the layer that is wrong or crashes, and then exits with status 1.
    """
    from torchmedic.commands.check import check

    return check(**given)
