"""Finds the handler of a request, and imports only the libraries that its job needs."""

# ruff: noqa: F401 - a module registers its handlers as it is imported.

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torchmedic.records.protocol import Reply, Request, profile, score, sparse, verify
from torchmedic.worker.handlers import HANDLERS
from torchmedic.worker.state import State


@contextmanager
def importing() -> Iterator[None]:
    """Collecting garbage among torch's million new objects would only slow each launch."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@importing()
def import_handlers(job: str) -> None:
    """`job` is the `__name__` of a module of the protocol."""
    if job == sparse.__name__:
        from torchmedic.worker.sparse import matrices, product

        return
    # Measuring comes with loading, or its import would count as the model's growth.
    from torchmedic.worker.load import inspection, variant
    from torchmedic.worker.measure import outputs, serving, timing

    if job == verify.__name__:
        from torchmedic.worker.verify import accuracy, cases, sweep
    elif job == score.__name__:
        from torchmedic.worker.score import calls, weights
    elif job == profile.__name__:
        from torchmedic.worker.profile import mixing, observe, whole_calls


def find_handler(request: type[Request[Reply]]) -> Callable[..., Reply]:
    if request not in HANDLERS:
        import_handlers(request.__module__)
    return HANDLERS[request]


def answer(state: State, request: Request[Reply]) -> Reply:
    return find_handler(type(request))(state, **vars(request))
