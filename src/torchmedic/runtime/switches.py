"""torch's global switches, held off while any thread is inside a tuned model."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

_lock = threading.Lock()
_holders: Counter[str] = Counter()
_before: dict[str, bool] = {}


@contextmanager
def _off(name: str, get: Callable[[], bool], put: Callable[[bool], None]) -> Iterator[None]:
    with _lock:
        if not _holders[name]:
            _before[name] = get()
            put(False)
        _holders[name] += 1
    try:
        yield
    finally:
        with _lock:
            _holders[name] -= 1
            if not _holders[name]:
                put(_before[name])


def onednn_off() -> AbstractContextManager[None]:
    backend = torch.backends.mkldnn
    return _off("onednn", lambda: bool(backend.enabled), lambda on: setattr(backend, "enabled", on))


def fastpath_off() -> AbstractContextManager[None]:
    backend = torch.backends.mha
    return _off("fastpath", backend.get_fastpath_enabled, backend.set_fastpath_enabled)
