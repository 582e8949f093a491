"""Lets a process fork after torch has used its OpenMP threads.

GNU OpenMP does not notice a fork, so the child would wait for ever for threads that it does not
have. Ending the pool just before the fork cures that, and both processes start a new one on demand.
"""

import ctypes
import functools
import os
import sys

import torch

_OMP_PAUSE_SOFT = 1


@functools.cache
def end_threads_before_fork() -> None:
    if sys.platform != "linux":  # Elsewhere torch uses an OpenMP that handles forks itself.
        return
    pause = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
    if pause is not None:
        os.register_at_fork(before=lambda: pause(_OMP_PAUSE_SOFT))
