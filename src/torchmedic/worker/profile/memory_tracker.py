"""The memory of tensors, followed from the operator that makes it until it is freed."""

import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torchmedic.worker.profile.tracing import OperatorCall


def blocks(tensor: Tensor) -> list[tuple[Any, int]]:
    """The objects that own a tensor's memory, with their bytes."""
    if tensor.is_mkldnn:
        return [(tensor, tensor.numel() * tensor.element_size())]
    parts = [tensor]
    if tensor.is_sparse:
        parts = [tensor._indices(), tensor._values()]
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [(part.untyped_storage(), part.untyped_storage().nbytes()) for part in parts]


def owner(tensor: Tensor) -> Any:
    """The object that holds a tensor's values. Its views have the same one."""
    return blocks(tensor)[-1][0]


def size_of(values: Iterable[Tensor]) -> int:
    """Shared memory counts once."""
    owners = {id(block): (block, size) for tensor in values for block, size in blocks(tensor)}
    return sum(size for _, size in owners.values())


class MemoryTracker:
    def __init__(self) -> None:
        # The live bytes that each module made.
        self.live: Counter[str] = Counter()
        self.total = 0
        self.peak, self.peak_module = 0, ""
        self._known: set[int] = set()

    def add(self, call: OperatorCall) -> bool:
        """Note the memory that an operator made, and say whether it made any."""
        given = {id(block): block for tensor in call.inputs for block, _ in blocks(tensor)}
        module, made = call.site.module, False
        for block, size in (pair for tensor in call.outputs for pair in blocks(tensor)):
            if id(block) not in given and id(block) not in self._known:
                made = True
                self._known.add(id(block))
                self.live[module] += size
                self.total += size
                weakref.finalize(block, self._free, id(block), module, size)
        if self.total > self.peak:
            self.peak, self.peak_module = self.total, module
        return made

    def made(self, tensor: Tensor) -> bool:
        """Whether an operator made this memory, which is then no input and no weight."""
        return id(owner(tensor)) in self._known

    def _free(self, key: int, module: str, size: int) -> None:
        self._known.discard(key)
        self.live[module] -= size
        self.total -= size
