"""Times the products of two models on one thread, with each microkernel that this CPU can run.

python benchmarks/microkernels.py encoder|decoder [ROWS ...]

Only the linear layers run, on random numbers, with the rounding of their inputs. All take turns in
one process, and each keeps its least CPU time.
"""

import copy
import ctypes
import math
import struct
import sys
import time
from unittest import mock

import torch

from torchmedic.kernels.native import build, library
from torchmedic.kernels.native.linear import NativeLinear
from torchmedic.kernels.native.quantized import LINEAR_KERNELS
from torchmedic.kernels.operation import NO_ACTIVATION, Operation

# The [output, input] sizes of one block's layers, the number of blocks, and the usual rows.
MODELS = {
    # MiniLM-L6
    "encoder": ([(1152, 384), (384, 384), (1536, 384), (384, 1536)], 6, [10, 128, 4096]),
    # SmolLM2-135M, with further blocks for the weights of its head.
    "decoder": ([(960, 576), (576, 576), (3072, 576), (576, 1536)], 38, [1, 2, 4, 8]),
}
ROUNDS = 15
# Many rows take long, and vary less.
MANY_ROWS, FEWER_ROUNDS = 1000, 3
# Far more than the last-level cache holds.
MEMORY_FLOATS = 2**25


class Products:
    def __init__(self, kind, shapes, blocks):
        self.run = library.load().run
        block = [kind(Operation(torch.randn(shape))) for shape in shapes]
        self.kernels = [copy.copy(kernel) for _ in range(blocks) for kernel in block]
        for kernel in self.kernels:
            kernel.packed = kernel.packed.clone()
        self.layers = [kernel.describe(NO_ACTIVATION) for kernel in self.kernels]
        self.bytes = sum(kernel.packed.nbytes for kernel in self.kernels)

    def __call__(self, x, output):
        tensors, rows = (x.data_ptr(), 0, output.data_ptr()), len(x)
        for layer in self.layers:
            self.run(struct.pack("9q", ctypes.addressof(layer), 1, *tensors, 1, 1, rows, 0))


def contenders(shapes, blocks):
    found = {}
    for instructions in library.usable_instruction_sets():
        loaded = library.Library(instructions)
        with mock.patch.object(library, "load", return_value=loaded):
            found[instructions.name, "float32", ""] = Products(NativeLinear, shapes, blocks)
            for precision, kind in LINEAR_KERNELS.items():
                for microkernel in build.MICROKERNELS:
                    with mock.patch.object(build, "MICROKERNELS", [microkernel]):
                        if library.microkernel_for(kind.code):
                            name = instructions.name, precision, microkernel.name
                            found[name] = Products(kind, shapes, blocks)
    return found


def least_times(calls, x, output):
    least = dict.fromkeys(calls, math.inf)
    for _ in range(ROUNDS if len(x) < MANY_ROWS else FEWER_ROUNDS):
        for name, call in calls.items():
            start = time.thread_time()
            call(x, output)
            least[name] = min(least[name], time.thread_time() - start)
    return least


def main(model, *counts):
    torch.set_num_threads(1)
    shapes, blocks, usual_rows = MODELS[model]
    calls = contenders(shapes, blocks)
    weights = blocks * sum(map(math.prod, shapes))
    memory = torch.ones(MEMORY_FLOATS)
    calls["memory"] = lambda *_: memory.sum()
    widest = max(map(max, shapes))
    for rows in map(int, counts or usual_rows):
        times = least_times(calls, torch.randn(rows, widest), torch.zeros(rows, widest))
        print(f"rows: {rows}; torch.sum reads {memory.nbytes / times.pop('memory') / 1e9:.1f} GB/s")
        for name, seconds in times.items():
            print(
                f"  {' '.join(name):32} {seconds * 1e3:8.2f} ms"
                f" {times[name[0], 'float32', ''] / seconds:5.2f}x float32"
                f" {2 * rows * weights / seconds / 1e9:5.0f} GOP/s"
                f" {calls[name].bytes / seconds / 1e9:5.1f} GB/s of weights"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
