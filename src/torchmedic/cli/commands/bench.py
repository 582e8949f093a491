from inspect import Parameter, signature
from typing import Annotated, Any

import typer

from torchmedic.catalog.studies import Option, Study, all_studies, flag_of
from torchmedic.cli import options
from torchmedic.cli.options import flag
from torchmedic.records.run import Run

_WHAT = "A study, an operator, a target or an experiment's TOML file; list shows them."


def command(
    what: Annotated[str, typer.Argument(metavar="WHAT", help=_WHAT)],
    inputs: options.Inputs = None,
    vary: Annotated[
        list[str] | None, flag("--vary", "KNOB=a,b", "Compare these; the first is the baseline.")
    ] = None,
    params: Annotated[
        list[str] | None,
        flag("--param", "NAME=a,b", "An argument of the operator or of the target's function."),
    ] = None,
    train: Annotated[bool, typer.Option("--train", help="Time forward and backward.")] = False,
    quick: Annotated[bool, typer.Option("--quick", help="Small sizes and one launch.")] = False,
    **rest: Any,
) -> Run:
    """Compare variants for time and memory, and check that they agree.

    The exit status is 1 if one gives a wrong result.
    """
    from torchmedic.commands.bench import bench

    given = {name: value for name, value in rest.items() if value is not None}
    return bench(
        what, inputs or (), vary=vary or (), params=params or (), train=train, quick=quick, **given
    )


def _parameter(study: Study, option: Option) -> Parameter:
    """Text, which the study parses as it does a value from Python."""
    default = "" if option.default is None else f" Default: {option.default}."
    info = flag(flag_of(option.name), option.metavar, f"{study.name}: {option.help}{default}")
    kind: Any = str if option.metavar else bool
    annotation = Annotated[kind | None, info]
    return Parameter(option.name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _fails(run: Run) -> bool:
    return any("mismatch" in result.details for result in run.results)


_own = [_parameter(study, option) for study in all_studies().values() for option in study.options]
*_common, _rest = signature(command).parameters.values()
command.__signature__ = signature(command).replace(parameters=[*_common, *_own, _rest])  # type: ignore[attr-defined]
command = options.measuring(_fails)(command)  # type: ignore[assignment]
