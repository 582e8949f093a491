"""Leaving the cores to the next worker."""

import os
import time


def settle() -> None:
    """Wait until this process's idle threads stop spinning."""
    for _ in range(0 if os.environ.get("OMP_NUM_THREADS") == "1" else 100):
        used = time.process_time()
        time.sleep(0.005)
        if time.process_time() - used < 0.001:
            return
