"""Why the doctor left a change out of the recipe, as the run file's summary lists it."""

from typing import Any, Literal

from torchmedic.records.run import Comparison, Knobs

# docs/formats.md explains each.
RejectionCode = Literal[
    "slower",
    "no-gain",
    "inconclusive",
    "outdone",
    "redundant",
    "more-memory",
    "over-limit",
    "no-effect",
    "inaccurate",
    "low-score",
    "failed",
    "not-confirmed",
]


def rejection(
    knobs: Knobs, code: RejectionCode, reason: str, timing: Comparison | None = None
) -> dict[str, Any]:
    entry: dict[str, Any] = {"knobs": knobs, "reason_code": code, "reason": reason}
    if timing:
        entry |= {"speedup": timing.speedup, "low": timing.low, "high": timing.high}
    return entry
