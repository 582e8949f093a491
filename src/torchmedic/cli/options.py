"""The flags that measuring commands share."""

import functools
from collections.abc import Callable
from inspect import Parameter, Signature, signature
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


Target = Annotated[
    str,
    typer.Argument(metavar="TARGET", help=f"{TARGET_FORMS}. Or, after --, your own command."),
]
Inputs = Annotated[
    list[str] | None,
    flag("--input", "[NAME=]SHAPE[:DTYPE]", "One per argument: 1x3x200..1200x320 or [3x480x640]."),
]
Tolerance = Annotated[
    float | None, flag("--tolerance", "ERROR", "The error allowed to lossy knobs. Default: 2e-2.")
]
Metric = Annotated[
    str | None,
    flag(
        "--metric",
        "NAME",
        "Judge lossy knobs on real inputs by cosine, agreement, tokens, boxes or file.py:name.",
    ),
]
MinScore = Annotated[
    float | None, flag("--min-score", "SCORE", "The least score to accept; 1 is full agreement.")
]
_Verbose = Annotated[
    bool, typer.Option("--verbose", help="Log each decision, and report the search's details.")
]

# Each is a key of `engine.settings.Options`, with its type and its flag.
_SHARED: dict[str, tuple[type, Any]] = {
    "shapes": (Path, flag("--shapes", "FILE", "Replay a log of shapes, one request a line.")),
    "data": (
        Path,
        flag("--data", "PATH", "Real inputs: images, audio, lines of text, or tensors."),
    ),
    "weights": (Path, flag("--weights", "FILE", "A state dict to load into the target.")),
    "call": (str, flag("--call", "METHOD", "Enter the model by this. Default: forward.")),
    "record_for": (str, flag("--record-for", "TIME", "Stop recording a command after this.")),
    "json": (Path, flag("--json", "FILE", "Save the run, raw samples included.")),
    "html": (Path, flag("--html", "FILE", "Save a report with plots, as one offline page.")),
    "threads": (int, flag("--threads", "N", "Fix the thread count on every side.")),
    "callers": (int, flag("--callers", "N", "Call the model from N threads, as a server does.")),
    "seed": (int, flag("--seed", "N", "Seeds weights, inputs and the order of blocks.")),
    "budget": (str, flag("--budget", "TIME", "For the whole command: 90, 90s or 5m.")),
    "timeout": (str, flag("--timeout", "TIME", "A worker that is silent this long has hung.")),
    "kill_memory": (
        str,
        flag("--kill-memory", "SIZE", "End a worker that passes this. Default: 80% of the free."),
    ),
    "requests": (int, flag("--requests", "N", "Measure memory growth over these. Default: 300.")),
    "cluster": (str, flag("--cluster", "ADDRESS", "Run on a Dask scheduler's hosts, or: local.")),
}


def run_and_report(measure: Callable[[], Run], verbose: bool = False) -> Run:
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


def measuring(fails: Callable[[Run], bool] = lambda run: False) -> Callable[[_Measure], _Command]:
    """Make a command of a function that takes `**options` and returns a run.

    It gets the shared flags, progress and the report, and exits with 1 if the run `fails`.
    """

    def decorate(measure: _Measure) -> _Command:
        @functools.wraps(measure)
        def command(verbose: bool, **given: Any) -> None:
            # A shared flag that was left out gets the default of the function.
            arguments = {k: v for k, v in given.items() if v is not None or k not in _SHARED}
            run = run_and_report(lambda: measure(**arguments), verbose)
            raise typer.Exit(int(fails(run)))

        own = [p for p in signature(measure).parameters.values() if p.kind is not p.VAR_KEYWORD]
        shared = [
            Parameter(
                name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, info]
            )
            for name, (kind, info) in _SHARED.items()
        ]
        shared.append(
            Parameter("verbose", Parameter.KEYWORD_ONLY, default=False, annotation=_Verbose)
        )
        command.__signature__ = Signature(own + shared)  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in own + shared}
        return command

    return decorate
