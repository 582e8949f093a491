"""Lists of facts about Python's objects, which csrc/guards.c checks before each call."""

import enum
import itertools
import types
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torchmedic.kernels.native import host, library

# An item or an attribute that is not there, or in a dict a value that may be anything.
ABSENT: Any = object()
# In C, a guard on a dict notes its tag where it has held, and no dict has this one.
_NO_TAG = 0


class Kind(enum.IntEnum):
    # In C, this is any pointer at an offset in the owner.
    TYPE = 0
    # `expected` has the keys and the values in turn. `key` is the object whose attributes they are.
    DICT = 1
    ITEM = 2
    ATTRIBUTE = 3
    # `key` is the function that iterates over the owner.
    ITERATION = 4
    # The owner is called, with `key` unless that is absent. The second compares by `==`.
    CALL = 5
    EQUAL_CALL = 6


class Guard(NamedTuple):
    kind: Kind
    owner: Any
    key: Any
    expected: Sequence[Any]
    # The attribute or the global by which it was reached.
    name: str = ""


def _record(guard: Guard) -> tuple[int, ...]:
    """A type, a slot and a function's part are each a pointer in the owner, and quick to read."""
    kind, owner, key, expected, _ = guard
    offset = host.TYPE_OFFSET if kind is Kind.TYPE else None
    if kind is Kind.ATTRIBUTE:
        descriptor = vars(type(owner)).get(key)
        offset = host.function_offsets().get((type(owner), key))
        if offset and type(owner) is types.FunctionType and expected[0] is None:
            expected = [ABSENT]
        elif not offset and type(descriptor) is types.MemberDescriptorType:
            is_own = descriptor.__objclass__ is type(owner)
            offset = host.slot_offset(descriptor) if is_own else None
    if offset:
        return Kind.TYPE, id(owner), offset, 1, id(expected[0])
    if kind is Kind.ITEM:
        return kind, id(owner), _NO_TAG, 2, id(expected[0]), id(key)
    detail = _NO_TAG if kind is Kind.DICT else id(key)
    return kind, id(owner), detail, len(expected), *map(id, expected)


class Guards:
    """It holds only `owned` alive, so that a model which the program drops is freed at once.

    The other objects it knows by their addresses. That is safe since each guard comes after one
    that finds its owner in place. A new object at an old address is no danger either: it passes
    only with the same type and the same contents.
    """

    def __init__(self, guards: Sequence[Guard], owned: Sequence[Any]) -> None:
        absent = id(ABSENT)
        records = list(map(_record, guards))
        self._starts = list(itertools.accumulate(map(len, records), initial=0))
        words = itertools.chain.from_iterable(records)
        self._words = array("Q", [0 if word == absent else word for word in words])
        self._address, self._count = self._words.buffer_info()[0], len(guards)
        self._owned = owned
        self._failing = library.load().failing_guard

    def hold(self) -> bool:
        return bool(self._failing(self._address, self._count) < 0)

    def failures(self) -> Iterator[int]:
        """The indices of all that fail. Only for guards whose objects are all alive."""
        start = 0
        while start < self._count:
            address = self._address + self._starts[start] * self._words.itemsize
            found = self._failing(address, self._count - start)
            if found < 0:
                return
            yield start + found
            start += found + 1
