"""What holds for the whole process while a call is watched or traced, and no longer."""

import builtins
import gc
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# A profiler sees that these are called, but not the name that they get, which may be computed.
LOOKUPS = ("getattr", "hasattr", "setattr")
_ORIGINALS = {name: vars(builtins)[name] for name in LOOKUPS}
_undo: list[Callable[[], None]] = []


def end_watch() -> None:
    for undo in _undo:
        undo()
    _undo.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=end_watch)


def pause_collector() -> None:
    """A finalizer would be taken for a part of the call, and in a trace be stopped at an effect."""
    if gc.isenabled():
        _undo.append(gc.enable)
        gc.disable()


@contextmanager
def announced_lookups(listener: Callable[[Any, str], None]) -> Iterator[None]:
    """`listener` gets the object and the name of each lookup in this thread, before it is made."""
    thread = threading.get_ident()

    def announcing(builtin: Any) -> Any:
        def lookup(owner: Any, name: str, /, *rest: Any) -> Any:
            if _undo and threading.get_ident() == thread:
                listener(owner, name)
            return builtin(owner, name, *rest)

        return lookup

    try:
        _undo.append(lambda: vars(builtins).update(_ORIGINALS))
        vars(builtins).update({name: announcing(each) for name, each in _ORIGINALS.items()})
        yield
    finally:
        end_watch()
