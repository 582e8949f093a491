"""The last step of `torchmedic run`, and all of it where there is no recipe to read."""

import os
import signal

from torchmedic.core.bootstrap import RUN_VARIABLES, is_off, with_task


def run_environment(options: str, defaults: bool = True) -> dict[str, str]:
    """`options` is what `RunOptions.decode` reads. No default replaces a user's variable."""
    if is_off():
        return dict(os.environ)
    return (RUN_VARIABLES if defaults else {}) | with_task(os.environ, "inject", options)


def become(words: list[str], variables: dict[str, str]) -> str:
    """The command takes over this process, so its signals and its exit status are its own.

    Returns only if it cannot start, with the reason.
    """
    # Python ignores these two, and an ignored signal would stay so in the command.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(words[0], words, variables)
    except (OSError, ValueError) as error:
        return str(getattr(error, "strerror", error))
