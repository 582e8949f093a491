"""The functions of Python and torch that csrc/guards.c calls, as its `struct host` lists them."""

import ctypes
import functools
import struct
import sys
import types

import torch

from torchmedic.core.errors import Unavailable

_PYTHON = (
    *("PyDict_Next", "PyDict_Size", "PyDict_GetItem", "PyObject_GenericGetAttr"),
    *("PyObject_Vectorcall", "PyIter_Next", "PyObject_RichCompareBool", "Py_DecRef", "PyErr_Clear"),
)
# These are part of torch's stable C interface.
_TORCH = (
    "torch_get_const_data_ptr",
    *("aoti_torch_get_dtype", "aoti_torch_get_dim"),
    *("aoti_torch_get_sizes", "aoti_torch_get_strides"),
)
_WORD = ctypes.sizeof(ctypes.c_void_p)
# An object's header ends with its type.
TYPE_OFFSET = object.__basicsize__ - _WORD
# Py_T_OBJECT_EX, the type of each member that `__slots__` makes.
_OBJECT_MEMBER = 16


class _Member(ctypes.Structure):
    """The start of a PyMemberDef."""

    _fields_ = (("name", ctypes.c_char_p), ("type", ctypes.c_int), ("offset", ctypes.c_ssize_t))


@functools.lru_cache(maxsize=1024)
def slot_offset(descriptor: types.MemberDescriptorType) -> int | None:
    """Where an instance holds the object that the descriptor stands for, if it is one."""
    last_word = id(descriptor) + types.MemberDescriptorType.__basicsize__ - _WORD
    member = ctypes.POINTER(_Member).from_address(last_word).contents
    return member.offset if member.type == _OBJECT_MEMBER else None


@functools.cache
def function_offsets() -> dict[tuple[type, str], int]:
    """Where a function and a cell hold their attributes. A function has NULL in place of None."""
    captured = object()

    def sample(positional: int = 0, *, keyword: int = 0) -> object:
        return captured

    fields = "__code__", "__defaults__", "__kwdefaults__", "__closure__", "__dict__"
    places = [(sample, field) for field in fields] + [(types.CellType(captured), "cell_contents")]
    return {
        (type(owner), field): offset
        for owner, field in places
        if (offset := _offset_of(id(getattr(owner, field)), owner, type(owner)))
    }


def _offset_of(address: int, owner: object, base: type) -> int | None:
    offsets = range(object.__basicsize__, base.__basicsize__, _WORD)
    found = (n for n in offsets if ctypes.c_void_p.from_address(id(owner) + n).value == address)
    return next(found, None)


def describe_host(torch_library: ctypes.CDLL) -> bytes:
    functions = [ctypes.pythonapi[name] for name in _PYTHON]
    functions += [torch_library[name] for name in _TORCH]
    words = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
    words += [_tensor_offset(), _tag_offset()]
    return struct.pack(f"{len(words)}Q", *words)


def _tensor_offset() -> int:
    with torch._C.DisableTorchFunction():
        tensor = torch.empty(0)
        if offset := _offset_of(tensor._cdata, tensor, torch._C.TensorBase):
            return offset
    raise Unavailable(f"the native kernels cannot read the tensors of torch {torch.__version__}")


def _tag_offset() -> int:
    """Python 3.11 has `ma_version_tag` after a dict's size. Later ones compare the entries."""
    return object.__basicsize__ + _WORD if sys.version_info < (3, 12) else 0
