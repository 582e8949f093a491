"""The flags that measuring commands share."""

import functools
from collections.abc import Callable
from inspect import Parameter, Signature
from pathlib import Path
from typing import Annotated, Any

import typer

from torchmedic.core.errors import TorchmedicError
from torchmedic.records.run import Run
from torchmedic.workloads.workload import TARGET_FORMS

_Measure = Callable[..., Run]
_Command = Callable[..., None]


def flag(name: str, metavar: str, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help, show_default=False)


def option(name: str, metavar: str, help: str, kind: Any = str) -> Any:
    """The annotation of a flag that may be left out."""
    return Annotated[kind | None, flag(name, metavar, help)]


def switch(name: str, help: str) -> Any:
    return Annotated[bool | None, typer.Option(name, help=help)]


Target = Annotated[
    str,
    typer.Argument(metavar="TARGET", help=f"{TARGET_FORMS}. Or, after --, your own command."),
]
Inputs = Annotated[
    list[str] | None,
    flag("--input", "[NAME=]SHAPE[:DTYPE]", "One per argument: 1x3x200..1200x320 or [3x480x640]."),
]
Tolerance = option(
    "--tolerance", "ERROR", "The error allowed to lossy knobs. Default: 2e-2.", float
)
Metric = Annotated[
    str | None,
    flag(
        "--metric",
        "NAME",
        "Judge a loss on real inputs by cosine, agreement, tokens, boxes, ranking or file.py:name.",
    ),
]
MinScore = Annotated[
    float | None, flag("--min-score", "SCORE", "The least score to accept; 1 is full agreement.")
]

# Apart from `verbose`, each is a key of `engine.settings.Options`.
_SHARED = {
    "shapes": option("--shapes", "FILE", "Replay a log of shapes, one request a line.", Path),
    "data": option(
        "--data", "PATH", "Real inputs: images, audio, lines of text, or tensors.", Path
    ),
    "weights": option("--weights", "FILE", "A state dict to load into the target.", Path),
    "call": option("--call", "METHOD", "Enter the model by this. Default: forward."),
    "record_for": option("--record-for", "TIME", "Stop recording a command after this."),
    "json": option("--json", "FILE", "Save the run, raw samples included.", Path),
    "html": option("--html", "FILE", "Save a report with plots, as one offline page.", Path),
    "threads": option("--threads", "N", "Fix the thread count on every side.", int),
    "callers": option("--callers", "N", "Call the model from N threads, as a server does.", int),
    "seed": option("--seed", "N", "Seeds weights, inputs and the order of blocks.", int),
    "budget": option("--budget", "TIME", "For the whole command: 90, 90s or 5m."),
    "timeout": option("--timeout", "TIME", "A worker that is silent this long has hung."),
    "kill_memory": option(
        "--kill-memory", "SIZE", "End a worker that passes this. Default: 80% of the free."
    ),
    "requests": option("--requests", "N", "Measure memory growth over these. Default: 300.", int),
    "cluster": option("--cluster", "ADDRESS", "Run on a Dask scheduler's hosts, or: local."),
    "verbose": switch("--verbose", "Log each decision, and report the search's details."),
}


def run_and_report(measure: Callable[[], Run], verbose: bool) -> Run:
    """If the command fails late, what it had found is shown before its error."""
    from torchmedic.cli.progress import progress
    from torchmedic.report.assemble import view_of
    from torchmedic.report.terminal import show

    try:
        with progress(verbose):
            run = measure()
    except TorchmedicError as error:
        if error.run:
            show(view_of(error.run))
        raise
    view = view_of(run)
    show(view.in_detail() if verbose else view)
    return run


def measuring(
    subject: dict[str, Any], flags: dict[str, Any], fails: Callable[[Run], bool] = lambda run: False
) -> Callable[[_Measure], _Command]:
    """Make a command of a function that takes the `subject` and the `flags` that were given.

    It gets the shared flags, progress and the report, and exits with 1 if the run `fails`.
    """
    parameters = [
        Parameter(name, Parameter.KEYWORD_ONLY, annotation=subject[name]) for name in subject
    ]
    for name, annotation in (flags | _SHARED).items():
        parameters.append(
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        )

    def decorate(measure: _Measure) -> _Command:
        @functools.wraps(measure)
        def command(verbose: bool | None, **arguments: Any) -> None:
            given = {name: value for name, value in arguments.items() if value is not None}
            run = run_and_report(lambda: measure(**given), bool(verbose))
            raise typer.Exit(int(fails(run)))

        command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorate
