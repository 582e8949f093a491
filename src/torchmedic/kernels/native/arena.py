"""Memory in huge pages, which is read about a tenth faster, and costs fewer page faults."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

_HUGE_PAGE = 2 * 2**20
_CACHE_LINE = 64
# A block is freed with the last of its tensors.
_BLOCK_BYTES = 16 * _HUGE_PAGE


def map_huge_pages(size: int) -> mmap.mmap:
    """Only the pages that are touched take memory."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # The system has no transparent huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


class Arena:
    """Lays packed weights one after another, so that fetching one runs on into the next."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)
        self._total = 0

    def keep(self, weight: Tensor) -> Tensor:
        """A copy of a contiguous tensor. The first few stay put: a small model fills no page."""
        self._total += weight.nbytes
        if self._total < _HUGE_PAGE:
            return weight
        size = weight.nbytes + -weight.nbytes % _CACHE_LINE
        if size > len(self._free):
            block = map_huge_pages(max(_BLOCK_BYTES, size + -size % _HUGE_PAGE))
            self._free = torch.frombuffer(block, dtype=torch.uint8)
        place, self._free = self._free[: weight.nbytes], self._free[size:]
        return place.view(weight.dtype).view(weight.shape).copy_(weight)
