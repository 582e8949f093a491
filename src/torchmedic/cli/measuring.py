"""`doctor`, `check` and `bench`, and the flags that they share."""

import functools
from collections.abc import Callable
from inspect import Parameter, Signature
from pathlib import Path
from typing import Annotated, Any

import typer

from torchmedic.catalog.studies import Option, Study, all_studies, flag_of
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
Target = Annotated[
    str,
    typer.Argument(metavar="TARGET", help=f"{TARGET_FORMS}. Or, after --, your own command."),
]
Inputs = option(
    "--input",
    "[NAME=]SHAPE[:DTYPE]",
    "One per argument: 1x3x200..1200x320 or [3x480x640].",
    list[str],
)
Tolerance = option(
    "--tolerance", "ERROR", "The error allowed to lossy knobs. Default: 2e-2.", float
)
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

_DOCTOR_FLAGS = {
    "inputs": Inputs,
    "goal": option("--goal", "GOAL", "latency (the default), memory or throughput."),
    "max_memory": option("--max-memory", "SIZE", "The most resident memory the recipe may need."),
    "max_latency": option(
        "--max-latency", "TIME", "The most that p99 latency may be, such as 50ms."
    ),
    "workers": option("--workers", "N", "Diagnose N worker processes that serve at once.", int),
    "allow": option("--allow", "WHAT", "Also consider: lossy, pad, runtime.", list[str]),
    "tolerance": Tolerance,
    "metric": Metric,
    "min_score": MinScore,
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

_CHECK_FLAGS = {
    "inputs": Inputs,
    "vary": option(
        "--vary", "KNOB=a,b", "Check these values, such as dtype=bfloat16 or isa=avx2.", list[str]
    ),
    "grad": switch("--grad", "Check input and parameter gradients too."),
    "recipe": option("--recipe", "FILE", "Check this recipe, as after an upgrade.", Path),
    "repro": option("--repro", "DIR", "Write a minimal script for each finding here.", Path),
    "sweep": switch("--sweep", "TARGET is an operator: try random configurations for 60s."),
    "tolerance": Tolerance,
    "metric": Metric,
    "min_score": MinScore,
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


def _measuring(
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


@_measuring({"target": Target}, _DOCTOR_FLAGS)
def doctor(**given: Any) -> Run:
    """Make a program or a model faster or leaner, check it, and write a recipe.

    Without --budget it takes up to 2 minutes. A slow model gets what it needs, up to 20.
    """
    from torchmedic.commands.doctor import doctor as command

    return command(**given)


def _check_failed(run: Run) -> bool:
    from torchmedic.commands.check import failed

    return failed(run)


@_measuring({"target": Target}, _CHECK_FLAGS, _check_failed)
def check(**given: Any) -> Run:
    """Do layouts, backends and dtypes give the same outputs and gradients?

    Names the layer that is wrong or crashes, and then exits with status 1.
    """
    from torchmedic.commands.check import check as command

    return command(**given)


def _study_flag(study: Study, own: Option) -> Any:
    """Text, which the study parses as it does a value from Python."""
    default = "" if own.default is None else f" Default: {own.default}."
    name, help = flag_of(own.name), f"{study.name}: {own.help}{default}"
    return option(name, own.metavar, help) if own.metavar else switch(name, help)


_WHAT = "A study, an operator, a target or an experiment's TOML file; list shows them."
_BENCH_FLAGS = {
    "inputs": Inputs,
    "vary": option("--vary", "KNOB=a,b", "Compare these; the first is the baseline.", list[str]),
    "params": option(
        "--param", "NAME=a,b", "An argument of the operator or of the target's function.", list[str]
    ),
    "train": switch("--train", "Time forward and backward."),
    "quick": switch("--quick", "Small sizes and one launch."),
    **{o.name: _study_flag(study, o) for study in all_studies().values() for o in study.options},
}


def has_mismatch(run: Run) -> bool:
    return any("mismatch" in result.details for result in run.results)


@_measuring(
    {"what": Annotated[str, typer.Argument(metavar="WHAT", help=_WHAT)]}, _BENCH_FLAGS, has_mismatch
)
def bench(**given: Any) -> Run:
    """Compare variants for time and memory, and check that they agree.

    The exit status is 1 if one gives a wrong result.
    """
    from torchmedic.commands.bench import bench as command

    return command(**given)
