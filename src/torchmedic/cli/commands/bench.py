from typing import Annotated, Any

import typer

from torchmedic.catalog.studies import Option, Study, all_studies, flag_of
from torchmedic.cli import options
from torchmedic.cli.options import option, switch
from torchmedic.records.run import Run


def _study_flag(study: Study, own: Option) -> Any:
    """Text, which the study parses as it does a value from Python."""
    default = "" if own.default is None else f" Default: {own.default}."
    name, help = flag_of(own.name), f"{study.name}: {own.help}{default}"
    return option(name, own.metavar, help) if own.metavar else switch(name, help)


_WHAT = "A study, an operator, a target or an experiment's TOML file; list shows them."
_FLAGS = {
    "inputs": options.Inputs,
    "vary": option("--vary", "KNOB=a,b", "Compare these; the first is the baseline.", list[str]),
    "params": option(
        "--param", "NAME=a,b", "An argument of the operator or of the target's function.", list[str]
    ),
    "train": switch("--train", "Time forward and backward."),
    "quick": switch("--quick", "Small sizes and one launch."),
    **{o.name: _study_flag(study, o) for study in all_studies().values() for o in study.options},
}


def _fails(run: Run) -> bool:
    return any("mismatch" in result.details for result in run.results)


@options.measuring(
    {"what": Annotated[str, typer.Argument(metavar="WHAT", help=_WHAT)]}, _FLAGS, _fails
)
def command(**given: Any) -> Run:
    """Compare variants for time and memory, and check that they agree.

    The exit status is 1 if one gives a wrong result.
    """
    from torchmedic.commands.bench import bench

    return bench(**given)
