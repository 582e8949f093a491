"""Loads the compiled library. The declarations here mirror csrc/kernels.h."""

import ctypes
import enum
import functools
import math
import os
import platform
import sys
from ctypes import c_float, c_int32, c_int64, c_uint64, c_void_p
from typing import Any

import torch

from torchmedic.core.errors import Unavailable
from torchmedic.core.machine import cpu_name
from torchmedic.kernels.native import build
from torchmedic.kernels.native.host import describe_host
from torchmedic.kernels.operation import Activation

MAX_CHAIN = 4
# The largest stride, padding or dilation. Its products with an image's sizes fit in 64 bits.
MAX_SETTING = 2**20


class CKernel(enum.IntEnum):
    CONV = 0
    STEM = 1
    DEPTHWISE = 2
    WINOGRAD2 = 3
    WINOGRAD4 = 4
    WINOGRAD4_LEAN = 5
    MAX_POOL = 6
    INT8 = 7
    INT8_WEIGHTS = 8
    BFLOAT16 = 9
    TRANSPOSED = 10
    INT4 = 11


# The values of `enum activation_kind`, by an activation's name and algorithm.
_ACTIVATION_KINDS = {
    ("none", ""): 0,
    ("relu", ""): 0,
    ("hardtanh", ""): 0,
    ("leaky_relu", ""): 1,
    ("silu", ""): 2,
    ("gelu", "none"): 3,
    ("gelu", "tanh"): 4,
    ("hardswish", ""): 5,
    ("hardsigmoid", ""): 6,
    ("sigmoid", ""): 7,
    ("tanh", ""): 8,
}


class CActivation(ctypes.Structure):
    _fields_ = (("kind", c_int32), ("low", c_float), ("high", c_float), ("slope", c_float))


class CWindow(ctypes.Structure):
    _fields_ = (("size", c_int64), ("stride", c_int64), ("padding", c_int64), ("dilation", c_int64))


class CLayer(ctypes.Structure):
    _fields_ = (
        ("kernel", c_int64),
        ("weight", c_void_p),
        ("bias", c_void_p),
        ("in_channels", c_int64),
        ("out_channels", c_int64),
        ("groups", c_int64),
        ("y", CWindow),
        ("x", CWindow),
        ("activation", CActivation),
        ("microkernel", c_void_p),
    )


def c_activation(activation: Activation) -> CActivation:
    result = CActivation(_ACTIVATION_KINDS[activation.name, activation.algorithm])
    result.low, result.high = -math.inf, math.inf
    if activation.name == "relu":
        result.low = 0
    elif activation.name == "hardtanh":
        result.low, result.high = activation.scalars
    elif activation.name == "leaky_relu":
        (result.slope,) = activation.scalars
    return result


class Library:
    """The kernels for one instruction set, running on torch's thread pool."""

    def __init__(self, instructions: build.InstructionSet) -> None:
        self.instructions = instructions
        host = ctypes.CDLL(torch._C.__file__)
        if not hasattr(host, "torch_parallel_for") or not hasattr(host, "torch_get_const_data_ptr"):
            raise Unavailable(
                f"torch {torch.__version__} does not share its thread pool with native kernels",
                "they need torch 2.10 or later",
            )
        path = build.library_path(instructions)
        hint = f"with GCC installed, run: {sys.executable} -m {build.__name__}"
        if not path.exists():
            raise Unavailable(f"the native kernels are not built{_build_failure()}", hint)
        try:
            self._library = ctypes.CDLL(str(path))
        except OSError as error:
            raise Unavailable(f"the native kernels cannot be loaded: {error}") from None
        self._library.tm_use_pool(host.torch_parallel_for, host.torch_get_num_threads)
        # ctypes releases the GIL during a call.
        self.run = self._library.tm_run
        self.execute = self._function("tm_execute", c_int32, *[c_void_p] * 4)
        self.digest = self._function("tm_digest", c_uint64, c_void_p, c_int64)
        # These keep the GIL: they are brief, or read Python's objects.
        self._library.tm_use_host(describe_host(host))
        self.end_call = self._held("tm_end_call", None, c_void_p)
        self.read_tensor = self._held("tm_read_tensor", c_int32, c_void_p, c_void_p)
        self.tensors_hold = self._held("tm_tensors_hold", c_int32, c_void_p, c_int64)
        self.failing_guard = self._held("tm_failing_guard", c_int64, c_void_p, c_int64)
        # Asking the CPU is slow in a virtual machine.
        self.find_microkernel = functools.cache(self._find_microkernel)

    def _function(self, name: str, *types: Any) -> Any:
        return ctypes.CFUNCTYPE(*types)((name, self._library))

    def _held(self, name: str, *types: Any) -> Any:
        return ctypes.PYFUNCTYPE(*types)((name, self._library))

    def address_of(self, name: str) -> int:
        return ctypes.cast(getattr(self._library, name), c_void_p).value or 0

    def _find_microkernel(self, symbol: str) -> int | None:
        """The address of its `struct microkernel`, if the library and the CPU have it."""
        if not hasattr(self._library, symbol):
            return None
        address: int | None = ctypes.CFUNCTYPE(c_void_p)((symbol, self._library))()
        return address


def _build_failure() -> str:
    if not build.FAILURE_FILE.exists():
        return ""
    return ": " + build.FAILURE_FILE.read_text(encoding="utf-8").partition("\n")[0]


def usable_instruction_sets() -> list[build.InstructionSet]:
    """The widest first. This follows ATen, so `ATEN_CPU_CAPABILITY` caps these kernels too."""
    if platform.machine().lower() in build.NEON.machines:
        return [build.NEON]
    by_capability = {"AVX512": [build.AVX512, build.AVX2], "AVX2": [build.AVX2]}
    return by_capability.get(torch.backends.cpu.get_cpu_capability(), [])


# What oneDNN may not use under each cap, such as the knob `isa` sets. These kernels follow it.
_BEYOND_CAP = {
    "AVX2": ("vpdpbusd", "vdpbf16ps"),
    "AVX512_CORE": ("vpdpbusd", "vdpbf16ps"),
    "AVX512_CORE_VNNI": ("vdpbf16ps",),
}


def microkernel_for(kernel: CKernel) -> tuple[build.Microkernel, int] | None:
    """The fastest for a quantised kernel, and its address."""
    beyond_cap = _BEYOND_CAP.get(os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper(), ())
    for each in build.MICROKERNELS:
        address = load().find_microkernel(f"tm_{each.name}_{kernel.name.lower()}")
        if address and each.name not in beyond_cap:
            return each, address
    return None


@functools.cache
def _is_amd() -> bool:
    return "AMD" in cpu_name()


def attention_microkernel() -> int | None:
    """For products in bfloat16, where those are faster. Intel's instruction for them is not."""
    found = microkernel_for(CKernel.BFLOAT16)
    return found[1] if found and found[0].name == "vdpbf16ps" and _is_amd() else None


@functools.cache
def load() -> Library:
    """The library for this CPU. Raises `Unavailable` with the reason if there is none."""
    usable = usable_instruction_sets()
    if not usable:
        raise Unavailable("the native kernels need AVX2, AVX-512 or NEON, and torch uses none here")
    return Library(usable[0])


def is_available() -> bool:
    try:
        load()
    except Unavailable:
        return False
    return True


def status() -> str:
    """The instruction set and microkernels in use, or why `kernels=native` is skipped."""
    try:
        parts = [load().instructions.name]
    except Unavailable as error:
        return "; ".join(filter(None, [error.message, error.hint]))
    for kernel in (CKernel.INT4, CKernel.INT8, CKernel.BFLOAT16):
        if found := microkernel_for(kernel):
            was_timed = load().instructions in found[0].timed_in
            tested = "timed on real hardware" if was_timed else "checked only under emulation"
            parts.append(f"{kernel.name.lower()} by {found[0].name}, {tested}")
    return "; ".join(parts)
