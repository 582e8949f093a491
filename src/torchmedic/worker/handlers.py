"""Marks the function that answers a request."""

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

from torchmedic.records.protocol import Reply, Request
from torchmedic.worker.state import State

Fields = ParamSpec("Fields")
Handler = Callable[Concatenate[State, Fields], Reply]

HANDLERS: dict[object, Callable[..., Any]] = {}


def handles(
    request: Callable[Fields, Request[Reply]],
) -> Callable[[Handler[Fields, Reply]], Handler[Fields, Reply]]:
    """Mark the function that answers `request`. It takes the state, then the request's fields."""

    def register(handler: Handler[Fields, Reply]) -> Handler[Fields, Reply]:
        HANDLERS[request] = handler
        return handler

    return register
