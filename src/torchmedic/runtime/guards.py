"""Cheap checks that what a rewrite read is still as it was."""

import sys
from itertools import chain, repeat
from operator import is_
from typing import Any

import torch
from torch import Tensor

# Stands for an attribute or a key that is absent.
MISSING: Any = object()

# Up to Python 3.11, each dict has a tag that changes with every write to it.
_HAS_DICT_TAGS = sys.version_info < (3, 12)
_dict_tag = torch._C._dynamo.guards.dict_version


def version_counter(tensor: Tensor) -> Tensor:
    """A tensor whose `_version` follows that of `tensor`, without keeping its memory alive."""
    with torch.inference_mode(False), torch._C.DisableTorchFunctionSubclass():
        alias = tensor.detach()
        if type(alias) is Tensor and alias.layout == torch.strided and not alias.is_quantized:
            alias.data = alias.new_empty(0)
    return alias


class Guards:
    """Reading through this object records what was seen. `hold` says whether it still is so.

    A large model has thousands of guards, checked on every call. By then its kernels have swept
    the caches, so what counts is the memory that a check touches. Hence the parallel lists.
    """

    def __init__(self) -> None:
        self._seen: set[tuple[str, int, Any]] = set()
        self._dicts: list[dict[Any, Any]] = []
        self._keys: list[Any] = []
        self._items: list[Any] = []
        self._key_orders: list[tuple[dict[Any, Any], list[Any]]] = []
        # Each of those dicts once, and their tags when they were last found unchanged.
        self._distinct_dicts: list[dict[Any, Any]] = []
        self._dict_tags: list[int] | None = None
        self._attributes: list[tuple[Any, str, Any]] = []
        self._objects: list[Any] = []
        self._types: list[type] = []
        self._containers: list[Any] = []
        self._lengths: list[int] = []
        self._filled: list[Any] = []
        self._elements: list[Any] = []
        self._counters: list[Tensor] = []
        self._versions: list[int] = []
        # The tensors whose values are guarded.
        self.tensors: list[Tensor] = []

    def _is_new(self, kind: str, owner: Any, key: Any = None) -> bool:
        known = len(self._seen)
        self._seen.add((kind, id(owner), key))
        return len(self._seen) > known

    def _watch(self, mapping: dict[Any, Any]) -> None:
        self._dict_tags = None
        if self._is_new("dict", mapping):
            self._distinct_dicts.append(mapping)

    def item(self, mapping: dict[Any, Any], key: Any) -> Any:
        value = dict.get(mapping, key, MISSING)
        if self._is_new("item", mapping, key):
            self._dicts.append(mapping)
            self._keys.append(key)
            self._items.append(value)
            self._watch(mapping)
        return value

    def attribute(self, owner: Any, name: str) -> Any:
        """For a class, a function or a closure's cell, which have no plain dict."""
        value = getattr(owner, name, MISSING)
        if self._is_new("attribute", owner, name):
            self._attributes.append((owner, name, value))
        return value

    def type_of(self, value: Any) -> Any:
        if self._is_new("type", value):
            self._objects.append(value)
            self._types.append(type(value))
        return type(value)

    def length(self, container: Any) -> None:
        if self._is_new("length", container):
            self._containers.append(container)
            self._lengths.append(len(container))

    def contents(self, container: Any) -> None:
        """Guard the elements of a list, a set or a dict, and their order."""
        if not self._is_new("contents", container):
            return
        if type(container) is dict:
            self._key_orders.append((container, list(container)))
            self._watch(container)
        else:
            self.length(container)
            if container:
                self._filled.append(container)
                self._elements.extend(container)
        if isinstance(container, dict):
            for key in container:
                self.item(container, key)

    def values_of(self, tensor: Tensor) -> None:
        if self._is_new("values", tensor):
            self.tensors.append(tensor)
            self.writes_to(tensor)

    def writes_to(self, tensor: Tensor) -> None:
        """Guard a tensor's values without keeping it alive.

        torch counts no writes to a tensor that was made in inference mode.
        """
        if not tensor.is_inference():
            counter = version_counter(tensor)
            self._counters.append(counter)
            self._versions.append(counter._version)

    def hold(self) -> bool:
        # Copying a list fetches its objects into the cache all at once, and not one after another.
        tags = [*map(_dict_tag, self._distinct_dicts[:])] if _HAS_DICT_TAGS else None
        if tags is None or tags != self._dict_tags:
            if not self._dicts_are_unchanged():
                return False
            self._dict_tags = tags
        if [counter._version for counter in self._counters[:]] != self._versions:
            return False
        if self._objects and [*map(type, self._objects[:])] != self._types:
            return False
        for owner, name, value in self._attributes:
            if getattr(owner, name, MISSING) is not value:
                return False
        if not self._containers:
            return True
        if [*map(len, self._containers[:])] != self._lengths:
            return False
        return all(map(is_, chain.from_iterable(self._filled), self._elements))

    def _dicts_are_unchanged(self) -> bool:
        for mapping, keys in self._key_orders:
            if len(mapping) != len(keys) or not all(map(is_, mapping, keys)):
                return False
        items = map(dict.get, self._dicts, self._keys, repeat(MISSING))
        return all(map(is_, items, self._items))
