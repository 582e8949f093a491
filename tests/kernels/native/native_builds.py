"""The builds of the native kernels that the tests run on.

Usually those are the installed libraries. `.ci/kernels` sets TEST_OTHER_BUILDS=1 for the slow
ones in their place: each instruction set under sanitizers, and NEON under qemu. With
TEST_ARM_LIBRARY=PATH they run on that library alone, such as one from a wheel.
"""

import ctypes
import os
import platform
import struct
import subprocess
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

from torchmedic.kernels.native import build, executor, library

STRICT = ["-Wall", "-Wextra", "-Wshadow", "-Werror"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
ARM_COMPILER = "aarch64-linux-gnu-gcc"
# As `enum message` in runner.c.
LAYERS, OPERATOR, MICROKERNEL = range(3)
# By address. The tests fill this in: it is the one size that a call does not tell.
WEIGHT_FLOATS = {}


class Runner:
    """Stands in for the library, and has runner.c make each call."""

    def __init__(self, instructions, process):
        self.instructions = instructions
        self.process = process

    def run(self, request):
        address, count, x, residual, output, *sizes = struct.unpack("9q", request)
        batch, height, width, planar = sizes
        layers = list((library.CLayer * count).from_address(address))
        weights = [WEIGHT_FLOATS[layer.weight] if layer.weight else 0 for layer in layers]
        rows, columns, buffers = height, width, []
        for layer, floats in zip(layers, weights, strict=True):
            rows, columns = (
                output_length(layer, layer.y, rows),
                output_length(layer, layer.x, columns),
            )
            buffers += [(layer.weight, floats), (layer.bias, layer.out_channels)]
        inputs = batch * height * width * layers[0].in_channels
        outputs = batch * rows * columns * layers[-1].out_channels
        buffers += [(x, inputs), (residual, outputs)]

        numbers = [
            *weights,
            *[0] * (library.MAX_CHAIN - count),
            count,
            batch,
            height,
            width,
            planar,
        ]
        numbers += [residual == output, inputs, outputs if residual else 0, outputs]
        message = bytes((library.CLayer * library.MAX_CHAIN)(*layers))
        message += struct.pack(f"{len(numbers)}q", *numbers)
        return self.exchange(LAYERS, message, buffers, output, outputs)

    def operate(self, name, operands):
        """The status, the result, and the memory in which that lies."""
        message = struct.pack("64sq", f"tm_operator_{name}".encode(), len(operands))
        for value, size in operands:
            memory = ctypes.string_at(value.data if size >= 0 else value.number, abs(size))
            message += bytes(value) + struct.pack("q", size) + memory
        reply, out = (ctypes.c_int64 * 2)(), executor.Value()
        self.exchange(OPERATOR, message, [], reply, 4)
        status, size = reply
        memory = ctypes.create_string_buffer(size)
        for part in out, memory:
            self.process.stdout.readinto(part)
        out.data = ctypes.addressof(memory)
        return status, out, memory

    def find_microkernel(self, symbol):
        address = ctypes.c_void_p()
        self.exchange(
            MICROKERNEL, struct.pack("64s", symbol.encode()), [], ctypes.byref(address), 2
        )
        return address.value

    def exchange(self, kind, message, buffers, output, outputs):
        send = self.process.stdin.write
        send(struct.pack("2q", kind, torch.get_num_threads()) + message)
        for start, floats in buffers:
            if start:
                send(ctypes.string_at(start, 4 * floats))
        self.process.stdin.flush()

        reply = self.process.stdout.read(4 * outputs)
        assert len(reply) == 4 * outputs, "the runner died; see its stderr"
        ctypes.memmove(output, reply, len(reply))
        return 0


def output_length(layer, window, length):
    if layer.kernel == library.CKernel.TRANSPOSED:
        return length * window.stride
    span = window.dilation * (window.size - 1) + 1
    return (length + 2 * window.padding - span) // window.stride + 1


def build_names():
    if os.environ.get("TEST_ARM_LIBRARY"):
        return ["neon-qemu"]
    names = [instructions.name for instructions in library.usable_instruction_sets()]
    if not os.environ.get("TEST_OTHER_BUILDS"):
        return names
    emulated = ["neon-qemu"] if platform.machine() == "x86_64" else []
    return [f"{name}-sanitized" for name in names] + emulated


@contextmanager
def open_build(name, folder, cpu="max"):
    set_name, _, form = name.partition("-")
    [instructions] = [each for each in build.INSTRUCTION_SETS if each.name == set_name]
    if not form:
        if not build.library_path(instructions).exists():
            pytest.skip("run python -m torchmedic.kernels.native.build first")
        yield library.Library(instructions)
        return

    # Beside the folder, so that the test files of one run compile it only once.
    program = folder.parent / f"runner-{name}"
    shared = program.with_suffix(".so")
    compiler, command = [*build.default_compiler(), *STRICT, *SANITIZERS], [program]
    if form == "qemu":
        shared = Path(os.environ.get("TEST_ARM_LIBRARY") or shared).resolve()
        compiler = [ARM_COMPILER, *STRICT]
        command = ["qemu-aarch64", "-cpu", cpu, "-L", "/usr/aarch64-linux-gnu", program]
    if not shared.exists():
        # Under the sanitizers, -O2 takes several minutes.
        with mock.patch.object(build, "FLAGS", build.FLAGS + ("-Og",) * (form != "qemu")):
            assert not build.compile_library(compiler, instructions, shared)
    if not program.exists():
        source = Path(__file__).with_name("runner.c")
        arguments = [f"-I{build.SOURCES}", "-pthread", source, shared, "-ldl", "-o", program]
        subprocess.run([*compiler, *arguments], check=True)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield Runner(instructions, process)
    assert process.returncode == 0
