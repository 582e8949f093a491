"""Which function answers which request."""

import gc
import importlib
import sys
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

from torchmedic.records.protocol import Reply, Request
from torchmedic.worker.state import State

Fields = ParamSpec("Fields")
Handler = Callable[Concatenate[State, Fields], Reply]

_HANDLERS: dict[object, Callable[..., Any]] = {}


def handles(
    request: Callable[Fields, Request[Reply]],
) -> Callable[[Handler[Fields, Reply]], Handler[Fields, Reply]]:
    """Mark the function that answers `request`. It takes the state, then the request's fields."""

    def register(handler: Handler[Fields, Reply]) -> Handler[Fields, Reply]:
        _HANDLERS[request] = handler
        return handler

    return register


def import_quickly(name: str) -> None:
    """Collecting garbage among torch's million new objects would only slow each launch."""
    if name not in sys.modules:
        gc.disable()
        try:
            importlib.import_module(name)
        finally:
            gc.enable()


def find_handler(request: type[Request[Reply]]) -> Callable[..., Reply]:
    import_quickly(f"{__package__}.{request.handled_in}")
    return _HANDLERS[request]


def answer(state: State, request: Request[Reply]) -> Reply:
    return find_handler(type(request))(state, **vars(request))
