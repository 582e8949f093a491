"""The commands, and the one place where errors become messages and exit statuses."""

import signal
import sys
from typing import Annotated, NoReturn

import typer

from torchmedic.cli import measuring, others
from torchmedic.cli.user_command import Runs, TakesCommand
from torchmedic.core.errors import TorchmedicError

app = typer.Typer(
    help="Make a PyTorch program faster on a CPU, and check that its answers stay the same.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command(cls=Runs)(others.run)
for _measure in (measuring.check, measuring.doctor, measuring.bench):
    app.command(cls=TakesCommand)(_measure)
for _command in (others.scan, others.report, others.compare, others.explain, others.env):
    app.command()(_command)
app.command("list")(others.list_)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"torchmedic {version('torchmedic')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Show whole tracebacks.")] = False,
) -> None:
    pass


def _fail(error: Exception, debug: bool) -> NoReturn:
    import traceback

    from torchmedic.core.files import NO_ROOM
    from torchmedic.report.terminal import printable

    if isinstance(error, OSError) and error.errno in NO_ROOM:
        known = TorchmedicError(
            f"cannot write {error.filename or 'a file'}: {error.strerror}",
            "free some space for the output and in the temporary folder, which TMPDIR sets",
        )
    elif not isinstance(error, TorchmedicError):
        message = f"unexpected {type(error).__name__}: {error}"
        known = TorchmedicError(message, "this is a bug in torchmedic; --debug shows where")
    else:
        known = error
    trace = known.trace or ""
    if debug:
        in_worker = getattr(error.__cause__, "details", {}).get("debug", "")
        trace = in_worker or "".join(traceback.format_exception(error))
    print(printable(f"{trace}error: {known}"), file=sys.stderr)
    sys.exit(known.exit_status)


def run_command(words: list[str]) -> None:
    # --debug may stand anywhere before a "--", after which the words are another command's.
    end = words.index("--") if "--" in words else len(words)
    ours = [word for word in words[:end] if word != "--debug"]
    endings = [signal.SIGTERM, signal.SIGHUP] if hasattr(signal, "SIGHUP") else [signal.SIGTERM]
    for name in endings:
        if signal.getsignal(name) is signal.SIG_DFL:  # Under nohup, a hang-up stays ignored.
            signal.signal(name, signal.default_int_handler)
    try:
        app(ours + words[end:], prog_name="torchmedic")
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        _fail(error, debug=len(ours) < end)
