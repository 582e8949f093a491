"""What native code prints. It needs no torch."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO


@contextmanager
def output_to(file: IO[bytes], descriptor: int = 1) -> Iterator[None]:
    """Libraries print through C's streams, past Python's."""
    flush, saved = ctypes.CDLL(None).fflush, os.dup(descriptor)
    flush(None)
    os.dup2(file.fileno(), descriptor)
    try:
        yield
    finally:
        flush(None)
        os.dup2(saved, descriptor)
        os.close(saved)
