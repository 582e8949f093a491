"""The executor's data, as csrc/executor.h declares it, and the memory that a call runs in."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from ctypes import c_int32, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from torchmedic.kernels.native import library
from torchmedic.kernels.native.arena import map_huge_pages

MAX_RANK = 8
MAX_OPERANDS = 256
OK, OUT_OF_MEMORY, DECLINED = range(3)
_NO_TYPE = -1
TYPES = {
    torch.uint8: 0,
    torch.int32: 3,
    torch.int64: 4,
    torch.float16: 5,
    torch.float32: 6,
    torch.float64: 7,
    torch.bool: 11,
    torch.bfloat16: 15,
}
# The executor computes on all of these in float32.
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# As in csrc/elementwise.c and csrc/reduce.c.
FUNCTIONS = (
    *("copy", "add", "sub", "mul", "div", "multiply_add", "minimum", "maximum"),
    *("eq", "ne", "lt", "le", "where", "abs", "and", "or", "floor_divide"),
    *("sqrt", "exp", "sin", "cos"),
)
REDUCTIONS = ("sum", "mean", "amax", "all", "any")
# Only the pages that a call touches take memory. What does not fit is freed after its call, so that
# one huge request is not paid for ever after.
WORKSPACE_BYTES = 256 * 2**20
# The most buffers that one instruction needs for itself.
_TEMPORARIES = 8


class Value(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("type", c_int32),
        ("rank", c_int32),
        ("number", c_int64),
        ("sizes", c_int64 * MAX_RANK),
        ("strides", c_int64 * MAX_RANK),
    )


class _Frame(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("constants", "slots", "workspace")),
        ("workspace_bytes", c_int64),
        ("buffers", c_void_p),
        *((name, c_int64) for name in ("buffer_count", "buffer_limit")),
        *((name, c_void_p) for name in ("received", "sent", "times")),
        *((name, c_int64) for name in ("slot", "spare_slot")),
    )


def operator_address(name: str) -> int:
    return library.load().address_of(f"tm_operator_{name}")


def read_tensor(tensor: Tensor, value: Value | None = None) -> Value:
    """Unlike `data_ptr`, this does not count as a write."""
    value = Value() if value is None else value
    if library.load().read_tensor(id(tensor), ctypes.addressof(value)) != OK:
        raise ValueError("the tensor has no memory of its own")
    return value


def constant_table(constants: Sequence[Any]) -> Any:
    """Of tensors, numbers and None. The caller keeps the tensors alive."""
    table = (Value * len(constants))()
    for value, constant in zip(table, constants, strict=True):
        if isinstance(constant, Tensor):
            read_tensor(constant, value)
            continue
        value.data = ctypes.addressof(value) + Value.number.offset
        if constant is None:
            value.type = _NO_TYPE
        elif isinstance(constant, float):
            value.type = TYPES[torch.float64]
            (value.number,) = struct.unpack("q", struct.pack("d", constant))
        else:
            value.type, value.number = TYPES[torch.int64], constant
    return table


def tensor_at(
    address: int, dtype: torch.dtype, sizes: Sequence[int], strides: Sequence[int]
) -> Tensor:
    """A tensor on memory that it does not own."""
    if 0 in sizes:
        return torch.empty(sizes, dtype=dtype)
    elements = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    memory = _whole_memory().from_address(address)
    return torch.frombuffer(memory, dtype=dtype, count=elements).as_strided(sizes, strides)


@functools.cache
def _whole_memory() -> Any:
    """ctypes keeps a class for each length of array, so one length serves all."""
    return ctypes.c_char * 2**47


class Workspace:
    """Fresh memory costs a page fault for each 4 KiB, so a workspace is kept from call to call."""

    def __init__(self) -> None:
        self.frame = _Frame(workspace_bytes=WORKSPACE_BYTES)
        self.address = ctypes.addressof(self.frame)
        self.slot_count = self.sent_words = 0
        if WORKSPACE_BYTES:
            self._memory = map_huge_pages(WORKSPACE_BYTES)
            self.frame.workspace = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))

    def reserve(self, slot_count: int, sent_words: int) -> None:
        self.slot_count = max(self.slot_count, slot_count)
        self.sent_words = max(self.sent_words, sent_words)
        self.frame.buffer_limit = self.slot_count + _TEMPORARIES
        self._slots = (Value * self.slot_count)()
        self._buffers = (c_int64 * 3 * self.frame.buffer_limit)()
        self.sent = (c_int64 * self.sent_words)()
        self.frame.slots = ctypes.addressof(self._slots)
        self.frame.buffers = ctypes.addressof(self._buffers)


# All graphs share these, so there are as many as calls run at once. Popping is atomic.
spare_workspaces: list[Workspace] = []


def take_workspace(slot_count: int, sent_words: int) -> Workspace:
    try:
        workspace = spare_workspaces.pop()
    except IndexError:
        workspace = Workspace()
    if workspace.slot_count < slot_count or workspace.sent_words < sent_words:
        workspace.reserve(slot_count, sent_words)
    return workspace
