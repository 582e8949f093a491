"""The commands other than those of measuring.py. Each imports its work only when it runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from torchmedic.cli.measuring import Metric, MinScore, flag, run_and_report
from torchmedic.core.errors import TorchmedicError
from torchmedic.core.extras import require_doctor_extra

# What code raises on a missing entry, or on a value of the wrong type or size.
_BAD_VALUE = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, StopIteration)

_PRECISIONS = "Accept a loss: bfloat16, int8-weights, int8 or int4."
_CHECKPOINTS = "A .safetensors, .pt, .pth, .ckpt, .bin or .npz file, a shard index or a folder."
_FORMATS = "terminal (the default), html, markdown, csv, github-benchmark."
_RULE = "A finding's rule. Omit it to list them."
_KINDS = "studies, operators, knobs, rules, metrics or targets. Default: all."


def run(
    recipe: Annotated[Path | None, typer.Argument(metavar="RECIPE", show_default=False)] = None,
    words: Annotated[list[str] | None, typer.Argument(metavar="-- COMMAND")] = None,
    quantize: Annotated[str | None, flag("--quantize", "PRECISION", _PRECISIONS)] = None,
    metric: Metric = None,
    min_score: MinScore = None,
    quiet: Annotated[bool, typer.Option("--quiet", help="Print only warnings.")] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Also say why a call is left to torch.")
    ] = False,
) -> None:
    """Run your own command, with its models made faster and their answers checked.

    It needs no recipe. One from the doctor adds process settings and its measured choices.
    TORCHMEDIC=off runs the command untouched.
    """
    from torchmedic.commands.run import run as command

    command(words or [], recipe, quantize, metric, min_score, quiet, verbose)


def scan(
    file: Annotated[Path, typer.Argument(metavar="FILE", help=_CHECKPOINTS)],
    flush: Annotated[
        Path | None, flag("--flush", "OUT", "Write a copy with the subnormal values zeroed.")
    ] = None,
    json: Annotated[Path | None, flag("--json", "FILE", "Save every tensor's counts.")] = None,
    html: Annotated[Path | None, flag("--html", "FILE", "Save the report as one page.")] = None,
) -> None:
    """Count the subnormal, NaN and infinite values in a checkpoint.

    It runs no model and no pickled code, and exits with 1 if it finds any.
    """
    from torchmedic.commands.scan import scan as command

    run = run_and_report(lambda: command(file, flush, json, html))
    raise typer.Exit(int(bool(run.findings)))


@contextmanager
def _blaming_damage(*paths: Path) -> Iterator[None]:
    """Loading does not check a run's summary, samples and details, which differ between releases.

    So damage to those shows only when a report reads them.
    """
    try:
        yield
    except _BAD_VALUE as error:
        names = " or ".join(f"'{path}'" for path in dict.fromkeys(paths))
        cause = f"{type(error).__name__}: {error}".removesuffix(": ")
        raise TorchmedicError(
            f"run file {names} is damaged: a value is missing or impossible ({cause:.200})",
            "save it again with --json FILE; if nothing has changed it, --debug shows what failed",
        ) from error


def report(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A file saved with --json.")],
    format: Annotated[str, flag("--format", "FORMAT", _FORMATS)] = "terminal",
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Also show the details of the doctor's search.")
    ] = False,
) -> None:
    """Print a saved run again, or in another format."""
    require_doctor_extra()
    from torchmedic.records.runfile import load_run
    from torchmedic.report.assemble import view_of
    from torchmedic.report.formats import parse_format, write

    format = parse_format(format)
    with _blaming_damage(run):
        view = view_of(load_run(run))
        write(view.in_detail() if verbose else view, format)


def compare(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="A file saved with --json.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="A later one of the same command.")],
    fail_slower: Annotated[
        str | None, flag("--fail-slower", "PERCENT", "Exit with 1 if latency rose more: 5%.")
    ] = None,
    fail_memory: Annotated[
        str | None, flag("--fail-memory", "PERCENT", "Exit with 1 if memory rose more: 10%.")
    ] = None,
    format: Annotated[
        str, flag("--format", "FORMAT", "terminal (the default), markdown or html.")
    ] = "terminal",
) -> None:
    """Put two saved runs side by side; a gate for CI.

    A rise that noise can explain is shown, and does not fail the gate.
    """
    require_doctor_extra()
    from torchmedic.records.runfile import load_run
    from torchmedic.report.compare import Limits, compare, parse_limit
    from torchmedic.report.compare_view import view
    from torchmedic.report.formats import parse_format, write

    format = parse_format(format, ("terminal", "markdown", "html"))
    slower = parse_limit(fail_slower, "--fail-slower")
    limits = Limits(slower, parse_limit(fail_memory, "--fail-memory"))
    with _blaming_damage(old, new):
        outcome = compare(load_run(old), load_run(new), limits)
        write(view(str(old), str(new), outcome), format)
    raise typer.Exit(int(outcome.fails))


def explain(
    rule: Annotated[str | None, typer.Argument(metavar="RULE", help=_RULE)] = None,
) -> None:
    """Show a rule's page: the cause, the evidence, the cost and the fix."""
    from torchmedic.report.catalogue import catalogue, page
    from torchmedic.report.terminal import show

    show(catalogue("rules") if rule is None else page(rule))


def list_(
    kind: Annotated[str | None, typer.Argument(metavar="[KIND]", help=_KINDS)] = None,
) -> None:
    """Show the studies, operators, knobs, rules, metrics and targets."""
    from torchmedic.report.catalogue import catalogue
    from torchmedic.report.terminal import show

    show(catalogue(kind))


def env() -> None:
    """Show the machine, the versions and the settings that affect a measurement."""
    from torchmedic.commands.env import inspect_machine

    run_and_report(inspect_machine)
