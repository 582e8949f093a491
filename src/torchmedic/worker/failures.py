"""An exception in a worker, as the parent needs it: the cause, the module, the user's frames."""

import traceback
from pathlib import Path
from traceback import FrameSummary
from typing import Any

from torchmedic.capture.record.sources import is_users
from torchmedic.core.errors import TorchmedicError, Unavailable
from torchmedic.worker import privacy
from torchmedic.worker.state import State


def summarise(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0][:400]}".removesuffix(": ")


def running_module(error: BaseException, state: State) -> str | None:
    """The innermost of the user's modules that the exception passed through."""
    names = {id(module): origin for module, origin in state.origins.items()}
    owners = [id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next((names[owner] for owner in reversed(owners) if owner in names), None)


def _private_reason(reason: str, error: BaseException | None, own: list[FrameSummary]) -> str:
    """An exception's text may quote the call, so the user's line takes its place."""
    while error:
        if not isinstance(error, TorchmedicError):
            reason = privacy.without_exception_text(reason, error)
        error = error.__context__
    return f"{reason} at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else reason


def describe_failure(error: BaseException, state: State) -> dict[str, Any]:
    ours = isinstance(error, TorchmedicError)
    cause = (ours and error.__cause__) or error
    frames = traceback.extract_tb(cause.__traceback__)
    own = [frame for frame in frames if is_users(frame.filename)]
    reason = error.message if isinstance(error, TorchmedicError) else summarise(error)
    return {
        "status": "skipped" if isinstance(error, Unavailable) else "failed",
        "reason": _private_reason(reason, error, own) if privacy.IS_PRIVATE else reason,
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
