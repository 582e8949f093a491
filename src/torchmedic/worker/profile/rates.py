"""Small measurements of this machine, against which a model's own figures are read."""

import math
import mmap
import resource
import statistics
import time
from collections.abc import Callable

import torch

from torchmedic.core.units import MIB
from torchmedic.kernels.onednn import operators as onednn

# Larger than the share of the last cache that one thread gets on most CPUs.
_COPIED_BYTES = 16 * MIB


def once(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    start = clock()
    work()
    return clock() - start


def fastest(
    work: Callable[[], object], seconds: float, clock: Callable[[], float] = time.perf_counter
) -> float:
    """The shortest of the calls that fit in `seconds`, since noise only ever adds. At least one."""
    best, deadline = math.inf, time.perf_counter() + seconds
    while best == math.inf or time.perf_counter() + best < deadline:
        best = min(best, once(work, clock))
    return best


def steady_clock() -> Callable[[], float]:
    """For work that only computes. One thread's CPU time leaves out other processes' turns."""
    return time.thread_time if torch.get_num_threads() == 1 else time.perf_counter


def faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def peak_gflops(seconds: float, dtype: torch.dtype = torch.float32) -> float:
    """The better of the BLAS library and oneDNN on a product that suits them."""
    rows, side = 256 * torch.get_num_threads(), 512
    x, weight = torch.randn(rows, side).to(dtype), torch.randn(side, side).to(dtype)
    products: list[Callable[[], object]] = [lambda: x @ weight]
    if onednn.supports(dtype):
        packed = onednn.pack_linear(weight, rows)
        products.append(lambda: onednn.linear(x, packed, None))
    best = min(fastest(product, seconds / len(products)) for product in products)
    return 2 * rows * side * side / best / 1e9


def contention(seconds: float) -> float:
    """How many times longer steady work takes for the turns that other processes get."""
    x, weight = torch.randn(128 * torch.get_num_threads(), 256), torch.randn(256, 256)
    deadline = time.perf_counter() + seconds
    times: list[float] = []
    while not times or time.perf_counter() < deadline:
        times.append(once(lambda: x @ weight))
    # Each call is far shorter than a turn, so the middling one was not interrupted.
    return max(1.0, statistics.mean(times) / statistics.median(times))


def bandwidth() -> float:
    """The bytes that a large copy reads and writes in a second."""
    source, target = (torch.ones(_COPIED_BYTES, dtype=torch.uint8) for _ in range(2))
    return 2 * _COPIED_BYTES / min(once(lambda: target.copy_(source)) for _ in range(3))


def seconds_per_fault() -> float:
    """What torch's threads take longer to fill a fresh mapping than a used one, and to unmap it."""
    prices = []
    for _ in range(5):
        with mmap.mmap(-1, 4 * MIB, mmap.MAP_PRIVATE) as mapping:
            tensor, before = torch.frombuffer(mapping, dtype=torch.float32), faults()
            fresh = once(tensor.zero_)
            count = faults() - before
            extra = fresh - min(once(tensor.zero_) for _ in range(3))
            del tensor
            extra += once(mapping.close)
        prices.append(max(0.0, extra) / max(1, count))
    return min(prices)
