"""Small measurements of this machine, against which a model's own figures are read."""

import math
import mmap
import resource
import time
from collections.abc import Callable

import torch

from torchmedic.core.units import MIB
from torchmedic.rewrite import private


def fastest(
    work: Callable[[], object], seconds: float, clock: Callable[[], float] = time.perf_counter
) -> float:
    """The shortest of the calls that fit in `seconds`, since noise only ever adds. At least one."""
    best, deadline = math.inf, time.perf_counter() + seconds
    while best == math.inf or time.perf_counter() + best < deadline:
        start = clock()
        work()
        best = min(best, clock() - start)
    return best


def steady_clock() -> Callable[[], float]:
    """For work that only computes. One thread's CPU time leaves out other processes' turns."""
    return time.thread_time if torch.get_num_threads() == 1 else time.perf_counter


def faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def peak_gflops(seconds: float) -> float:
    """The better of the BLAS library and oneDNN on a float32 product that suits them."""
    rows, side = 256 * torch.get_num_threads(), 512
    x, weight = torch.randn(rows, side), torch.randn(side, side)
    products: list[Callable[[], object]] = [lambda: x @ weight]
    if private.supports(torch.float32):
        packed = private.pack_linear(weight, rows)
        products.append(lambda: private.linear(x, packed, None, ("none", [], "")))
    best = min(fastest(product, seconds / len(products)) for product in products)
    return 2 * rows * side * side / best / 1e9


def seconds_per_fault() -> float:
    """What torch's threads take longer to fill a fresh mapping than a used one, and to unmap it."""
    prices = []
    for _ in range(5):
        with mmap.mmap(-1, 4 * MIB, mmap.MAP_PRIVATE) as mapping:
            tensor, before = torch.frombuffer(mapping, dtype=torch.float32), faults()
            fresh = fastest(tensor.zero_, 0)
            count = faults() - before
            extra = fresh - min(fastest(tensor.zero_, 0) for _ in range(3))
            del tensor
            extra += fastest(mapping.close, 0)
        prices.append(max(0.0, extra) / max(1, count))
    return min(prices)
