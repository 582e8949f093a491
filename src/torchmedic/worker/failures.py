"""An exception in a worker, as the parent needs it: the cause, the module, the user's frames."""

import os
import sysconfig
import traceback
from pathlib import Path
from typing import Any

from torchmedic.core.errors import TorchmedicError, Unavailable
from torchmedic.worker.state import State

_NOT_THE_USERS = (
    "<",
    f"{Path(__file__).parents[1]}{os.sep}",
    *(f"{sysconfig.get_path(name)}{os.sep}" for name in ("stdlib", "purelib", "platlib")),
)


def summarise(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0][:400]}".removesuffix(": ")


def running_module(error: BaseException, state: State) -> str | None:
    """The innermost of the user's modules that the exception passed through."""
    names = {id(module): origin.name for module, origin in state.origins.items()}
    owners = [id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next((names[owner] for owner in reversed(owners) if owner in names), None)


def describe_failure(error: BaseException, state: State) -> dict[str, Any]:
    ours = isinstance(error, TorchmedicError)
    cause = (ours and error.__cause__) or error
    frames = traceback.extract_tb(cause.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
    return {
        "status": "skipped" if isinstance(error, Unavailable) else "failed",
        "reason": error.message if isinstance(error, TorchmedicError) else summarise(error),
        "details": {
            "hint": error.hint if isinstance(error, TorchmedicError) else None,
            "knob": error.knob if isinstance(error, Unavailable) else None,
            "explained": ours,
            "module": running_module(cause, state),
            "line": f"{own[-1].filename}:{own[-1].lineno}: {own[-1].line}" if own else None,
            "trace": "".join(traceback.format_list(own)),
            "debug": "".join(traceback.format_exception(error)),
        },
    }
