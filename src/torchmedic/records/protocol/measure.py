"""Requests for time and memory. `Load` comes first, unless a request says otherwise."""

from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

from torchmedic.records.protocol import Request


class Samples(TypedDict):
    """One entry for each timed request."""

    latency: list[float]
    # Only where the requests differ, or in a replay.
    elements: NotRequired[list[int]]
    # Only in a replay.
    rss: NotRequired[list[int]]
    # Only where calls overlap, and one for the whole block: the seconds from its start to its end.
    elapsed: NotRequired[list[float]]
    # Only where some call generates: the seconds to its first token, and the tokens that it wrote.
    first_token: NotRequired[list[float]]
    tokens: NotRequired[list[int]]


@dataclass(frozen=True)
class Window:
    latency: list[float]
    # From the start of the window, less the time spent making inputs.
    elapsed: float
    made_graphs: bool = False


@dataclass(frozen=True)
class Footprint:
    """A worker's proportional share of anonymous memory, and the files that it has resident."""

    own: int
    files: int


@dataclass(frozen=True)
class OutputInfo:
    heap_peak: int | None
    output_max: float
    # For the result's details: the output's layout, and perhaps the kernel and the profile.
    details: dict[str, Any]


class WarmUp(Request[float]):
    """Make the first call. Gives its seconds."""


class TimeBlock(Request[Samples]):
    """Time `count` requests from number `start`, after one untimed call if `lead` is set."""

    start: int
    count: int
    replay: bool
    lead: bool


class ServeLargest(Request[None]):
    """Serve the largest request, for its mark on peak memory."""


class ReadMemory(Request[dict[str, int]]):
    """The bytes of each memory metric, by its name in the run file."""


class ServeWindow(Request[Window]):
    """Serve back to back from `begin`, on the system's monotonic clock.

    With a `count`, the workers of a group take that many requests from the file `queue` between
    them. Without one, each serves for `seconds`.
    """

    begin: float
    seconds: float
    queue: str
    start: int
    count: int | None


class ReadFootprint(Request[Footprint]):
    """The memory that this worker adds to its group."""


class InspectOutput(Request[OutputInfo]):
    """After `Rewrite`: what one untimed call gives, holds and runs."""

    profile: bool
