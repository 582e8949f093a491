"""Removes a folder of the user's data, or a lock file, even if this process is killed."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# Its input ends when we close it or die. A process that is still writing may need a few tries.
_CLEANUP = """
import os, shutil, signal, sys, time
for name in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
    signal.signal(name, signal.SIG_IGN)
print(flush=True)
sys.stdin.read()
if os.path.isfile(sys.argv[1]):
    sys.exit(os.remove(sys.argv[1]))
for _ in range(50):
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    if not os.path.exists(sys.argv[1]):
        break
    time.sleep(0.1)
"""


@contextmanager
def removed_afterwards(folder: Path) -> Iterator[None]:
    """The cleanup process has its own session, so a signal to our process group spares it."""
    words = [sys.executable, "-I", "-S", "-c", _CLEANUP, str(folder)]
    pipe = subprocess.PIPE
    with subprocess.Popen(words, stdin=pipe, stdout=pipe, start_new_session=True) as cleanup:
        assert cleanup.stdout
        cleanup.stdout.readline()
        yield
