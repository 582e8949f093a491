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


def _head(guard: Guard) -> tuple[int, int, int]:
    """A type and a slot are each a pointer at some offset in the owner, which is quick to read."""
    kind, owner, key, _, _ = guard
    offset = host.TYPE_OFFSET if kind is Kind.TYPE else None
    if kind is Kind.ATTRIBUTE:
        descriptor = vars(type(owner)).get(key)
        if type(descriptor) is types.MemberDescriptorType and descriptor.__objclass__ is type(
            owner
        ):
            offset = host.slot_offset(descriptor)
    return (kind, id(owner), id(key)) if offset is None else (Kind.TYPE, id(owner), offset)


class Guards:
    """It holds only `owned` alive, so that a model which the program drops is freed at once.

    The other objects it knows by their addresses. That is safe since each guard comes after one
    that finds its owner in place. A new object at an old address is no danger either: it passes
    only with the same type and the same contents.
    """

    def __init__(self, guards: Sequence[Guard], owned: Sequence[Any]) -> None:
        absent = id(ABSENT)
        records = [
            (*_head(guard), len(guard.expected), *map(id, guard.expected)) for guard in guards
        ]
        self._starts = list(itertools.accumulate(map(len, records), initial=0))
        words = itertools.chain.from_iterable(records)
        self._words = array("Q", [0 if word == absent else word for word in words])
        for guard, start in zip(guards, self._starts, strict=False):
            if guard.kind is Kind.DICT:
                self._words[start + 2] = 0  # No dict has this tag.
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
