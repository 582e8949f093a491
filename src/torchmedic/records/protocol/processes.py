"""Requests to a fork server: a process that imports torch once, for all its forks."""

from torchmedic.records.protocol import Request


class Preload(Request[None]):
    """Import these modules beside torch."""

    modules: list[str]


class Fork(Request[int]):
    """Start a worker on the socket and the log file that come with this request. Gives its pid."""


class Reap(Request[int]):
    """Wait for a fork to end. Gives its exit code."""

    pid: int
