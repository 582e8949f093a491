"""Memory for the images within a stretch, kept from call to call.

Fresh memory of this size costs a page fault for each 4 KiB, which can take as long as the layer
that fills it. All models share the spare workspaces, so there are as many as calls run at once.
"""

import numpy
import torch
from torch import Tensor

from torchmedic.core.heap import trim_heap

# Each image starts on a cache line.
ALIGNMENT_FLOATS = 16
# A larger workspace is freed after its call, so that one huge request is not paid for ever after.
_MAX_KEPT_FLOATS = 256 * 2**20 // 4
# Below this, a larger workspace adds too little to the peak for trimming the heap to be worth it.
_MIN_TRIMMING_FLOATS = 16 * 2**20 // 4

# Taking from a list and adding to it are atomic.
_spare: list["Workspace"] = []


class Workspace:
    def __init__(self, floats: int) -> None:
        # NumPy asks for huge pages, and no mode of torch's can make this another kind of tensor.
        memory = numpy.empty(floats + ALIGNMENT_FLOATS, numpy.float32)
        skipped = -(memory.ctypes.data // memory.itemsize) % ALIGNMENT_FLOATS
        with torch.inference_mode(False):
            self.values: Tensor = torch.from_numpy(memory[skipped:])
        self.address, self.floats = self.values.data_ptr(), floats


def take(floats: int) -> Workspace:
    try:
        workspace = _spare.pop()
    except IndexError:
        return Workspace(floats)
    if workspace.floats >= floats:
        return workspace
    del workspace  # Before the larger one is made.
    if floats >= _MIN_TRIMMING_FLOATS:
        # The largest request so far sets the peak, and earlier ones have left free memory behind.
        trim_heap()
    return Workspace(floats)


def give_back(workspace: Workspace) -> None:
    if workspace.floats <= _MAX_KEPT_FLOATS:
        _spare.append(workspace)
