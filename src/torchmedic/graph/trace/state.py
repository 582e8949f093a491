"""All the state that a call's Python can reach, as guards.

Objects are followed through all their attributes and contents. Classes, Python modules and globals
are followed by the names in the functions that run. Each function is added before its first
instruction runs, so the guards describe the state from before the call.
"""

import builtins
import contextvars
import enum
import functools
import gc
import inspect
import logging
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.graph.guards import ABSENT, Guard, Guards, Kind
from torchmedic.graph.ir import NoGraph
from torchmedic.graph.trace.allowed import (
    LIBRARIES,
    TRUSTED_MODULES,
    is_immutable,
    require_harmless,
    require_no_hidden_calls,
)
from torchmedic.graph.trace.lookups import LOOKUPS

# `vars` can read an attribute that no function names. Such attributes are followed this far, and
# containers in them up to this length. Beyond that lie the likes of a trainer or a vocabulary.
_MAX_UNNAMED_STEPS = 2
_MAX_UNNAMED_LENGTH = 256
_MAX_GUARDS = 500_000
# Where the user's own code has one of these, all attributes are followed.
_READ_ANY_ATTRIBUTE = {"vars", "__dict__", "__getattribute__", "attrgetter", "methodcaller"}
_BOOKKEEPING = vars(nn.Module()).keys()
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_SEQUENCES = (tuple, list, set, frozenset, deque)
_LRU_CACHE = type(functools.cache(len))
# The classes written in C whose state can be seen, with the attributes that hold it.
_FIELDS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((object, dict, OrderedDict, types.SimpleNamespace, *_SEQUENCES), ()),
    **dict.fromkeys((torch.Size, types.ModuleType, _LRU_CACHE, weakref.ref), ()),
    **dict.fromkeys((staticmethod, classmethod), ("__func__",)),
    types.MethodType: ("__func__", "__self__"),
    types.CellType: ("cell_contents",),
    functools.partial: ("func", "args", "keywords"),
    defaultdict: ("default_factory",),
    property: ("fget", "fset", "fdel"),
    slice: ("start", "stop", "step"),
}
# A logger says nothing while these stay as they are. Any change of a level clears `_cache`.
_LOGGER_FIELDS = ("disabled", "level", "_cache")
_NO_VALUE = object()
# Imports are guarded by their names, and a logger takes this lock only to fill its cache.
_NO_STATE = {id(sys.modules), id(vars(logging)["_lock"])}


@functools.lru_cache(maxsize=4096)
def c_base(kind: Any) -> Any:
    """The nearest base of a class that is written in C."""
    for base in kind.__mro__:
        is_native = base.__flags__ & _IMMUTABLE_TYPE or not base.__flags__ & _HEAP_TYPE
        if base.__module__ == "typing":  # `Generic` has no state.
            continue
        if is_native or type(vars(base).get("__new__")) is types.BuiltinFunctionType:
            return base
    return object


class State:
    def __init__(
        self, roots: Iterable[Any], functions: dict[types.CodeType, dict[str, Any]]
    ) -> None:
        """`functions` are those that are known to run, with their globals."""
        self.guards: list[Guard] = []
        self.seen: dict[int, Any] = {}
        self.functions: dict[types.CodeType, dict[str, Any]] = {}
        # Caches grow during a call, and that is no effect.
        self.caches: set[int] = set()
        self._owned: list[Any] = []
        self._names: set[str] = set()
        self._items: set[tuple[int, str]] = set()
        # What is followed only once some function names it, by that name.
        self._waiting: dict[str, list[Any]] = defaultdict(list)
        # The items of containers that no function has named so far.
        self._unnamed_items: dict[int, list[Any]] = {}
        self._follows_all = False
        self._unnamed: list[tuple[Any, str, int]] = []
        self._lookups: dict[tuple[int, str], Any] = {}
        self._not_yet_run: dict[types.CodeType, list[Any]] = defaultdict(list)
        self._accounted_for: set[types.CodeType] = set()
        self._python_modules: list[types.ModuleType] = []
        self._pending: list[tuple[Any, str, int]] = [(root, "", 0) for root in (*roots, Tensor)]
        self._follow()
        for code, namespace in functions.items():
            self.add_function(code, namespace)

    def again(self, roots: Iterable[Any]) -> "State":
        """What the same functions reach now."""
        state = State(roots, self.functions)
        for (_, name), owner in self._lookups.items():
            state.add_lookup(owner, name)
        return state

    def add_function(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        self.functions[code] = namespace
        texts = {constant for constant in code.co_consts if type(constant) is str}
        self._accounted_for.update(c for c in code.co_consts if type(c) is types.CodeType)
        self._name({*code.co_names, *texts})
        for function in self._not_yet_run.pop(code, ()):
            self._add_closure(function)
        if str(namespace.get("__name__")).partition(".")[0] not in TRUSTED_MODULES:
            self._add_globals(code, namespace)
        if _is_users(namespace):
            require_no_hidden_calls(code, namespace)
            if not _READ_ANY_ATTRIBUTE.isdisjoint(code.co_names):
                self._pending += self._unnamed
                self._follows_all, self._unnamed = True, []
        self._follow()

    def add_lookup(self, owner: Any, name: str) -> None:
        """Before `getattr` and its like."""
        kind = type(owner)
        is_module = issubclass(kind, types.ModuleType)
        is_bare = id(owner) in self.seen and issubclass(kind, Tensor | types.FunctionType)
        key = id(owner) if is_module or is_bare else 0, name
        if key in self._lookups or type(name) is not str:
            return
        self._lookups[key] = owner if key[0] else None
        self._name({name})
        if is_module:
            self._add_names(vars(owner), [name])
            self._add_item(vars(owner), name)
        elif is_bare and id(vars(owner)) not in self.seen:
            self._add_attributes(owner, 0)
        self._follow()

    def _name(self, names: set[str]) -> None:
        new_names = names - self._names
        self._names |= new_names
        for name in new_names:
            self._pending += [(value, name, 0) for value in self._waiting.pop(name, ())]
        for module in self._python_modules:
            self._add_names(vars(module), new_names)

    def unreached_closure(self) -> types.CodeType | None:
        """A function that ran with a closure which neither the state nor the call explains."""
        unexplained = self.functions.keys() - self._accounted_for
        for code in unexplained:
            package = str(self.functions[code].get("__name__")).partition(".")[0]
            if set(code.co_freevars) - {"__class__"} and package not in {"torch", *TRUSTED_MODULES}:
                return code
        return None

    def add_setting(self, getter: Any) -> None:
        with suppress(TypeError, RuntimeError):  # It asks about an argument, not about torch.
            value = getter()
            self._owned += [getter, value]
            self.guards.append(Guard(Kind.EQUAL_CALL, getter, ABSENT, [value], getter.__name__))

    def compiled(self) -> Guards:
        return Guards(self.guards, self._owned)

    def changes(self) -> list[Guard]:
        """The guards that no longer hold."""
        failed = [self.guards[index] for index in self.compiled().failures()]
        return [guard for guard in failed if id(guard.owner) not in self.caches]

    def _add_globals(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        self._add_names(namespace, code.co_names)
        for name in code.co_names:
            if name not in namespace and name in vars(builtins):
                self._add_item(namespace, name)
                self._add_names(vars(builtins), [name])
            elif name not in namespace:
                for module in _importable(name, namespace):
                    self._add_names(vars(module), code.co_names)

    def _add_item(self, namespace: dict[str, Any], name: str) -> bool:
        if (id(namespace), name) in self._items or (
            namespace is vars(builtins) and name in LOOKUPS
        ):
            return False
        self._items.add((id(namespace), name))
        self._owned += [namespace, name]
        self.guards.append(Guard(Kind.ITEM, namespace, name, [namespace.get(name, ABSENT)], name))
        return True

    def _add_names(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        """These names in a Python module, and in the modules that they lead to."""
        found, visited = [namespace], {id(namespace)}
        for each in found:
            is_torchs = str(each.get("__name__")).partition(".")[0] == "torch"
            for name in each.keys() & names:
                value, is_new = each[name], self._add_item(each, name)
                if issubclass(type(value), types.ModuleType):
                    if is_new:
                        self._owned.append(value)
                        # A module of settings may be handed to any function.
                        self._pending.append(
                            (value if _is_users(vars(value)) else type(value), name, 0)
                        )
                    if id(vars(value)) not in visited:
                        visited.add(id(vars(value)))
                        found.append(vars(value))
                elif not is_new:
                    continue
                elif id(value) in _NO_STATE or (is_torchs and not _is_followed(value)):
                    # torch's objects that are written in C are judged by the calls that they get.
                    self._owned.append(value)
                else:
                    self._pending.append((value, name, 0))

    def _follow(self) -> None:
        while self._pending:
            value, name, steps = self._pending.pop()
            if is_immutable(value):
                self._owned.append(value)
                if issubclass(type(value), enum.Enum) and id(vars(value)) not in self.seen:
                    self._add_attributes(value, steps)
                continue
            if self._follows_all:
                steps = 0
            if steps:
                self._waiting[name].append(value)
                self._unnamed.append((value, name, 0))
            elif issubclass(type(value), functools.partial) and inspect.isbuiltin(value.func):
                require_harmless(value.func)  # Its calls are not announced.
            if id(value) not in self.seen:
                self._add_object(value, name, steps)
            elif not steps:
                self._pending += [
                    (item, name, 0) for item in self._unnamed_items.pop(id(value), ())
                ]
        if len(self.guards) > _MAX_GUARDS:
            raise NoGraph("it can reach too much state to check on each call")

    def _add_object(self, value: Any, name: str, steps: int) -> None:
        kind: Any = type(value)
        base = c_base(kind)
        if steps and not issubclass(kind, Tensor):
            is_long = base in (dict, OrderedDict, *_SEQUENCES) and len(value) > _MAX_UNNAMED_LENGTH
            is_far = steps > _MAX_UNNAMED_STEPS or name in _BOOKKEEPING
            if is_long or is_far or base not in _FOLLOWED:
                return
        self.seen[id(value)] = value
        if issubclass(kind, type):
            self._add_class(value)
        elif kind is types.FunctionType:
            self._add_function_object(value)
        elif issubclass(kind, Tensor):
            self._owned.append(value)
            self._pending.append((kind, name, 0))
            if vars(value):
                self._add_attributes(value, steps)
        elif issubclass(kind, types.ModuleType):
            self._owned.append(value)
            self._python_modules.append(value)
            self._add_names(vars(value), set(self._names))
        elif kind is types.BuiltinFunctionType:
            self._owned.append(value)
            if isinstance(value.__self__, (dict, *_SEQUENCES)):
                self._pending.append((value.__self__, name, steps))
        elif kind is contextvars.ContextVar:
            self._add_call(value.get, _NO_VALUE, name)
        elif kind is types.MappingProxyType:
            self._owned.append(value)
            self._pending.append((gc.get_referents(value)[0], name, steps))
        elif issubclass(kind, logging.Logger):
            self._owned.append(value)
            self._add_names(vars(value), _LOGGER_FIELDS)
            self.caches.add(id(vars(value)["_cache"]))
        elif kind.__module__.startswith("torchmedic.") and not issubclass(kind, nn.Module):
            self._owned.append(value)
            attributes = object.__getattribute__(value, "__dict__")
            self._pending += [(attributes.get(n), name, 0) for n in ("__wrapped__", "_interceptor")]
        elif kind.__name__ == "instancemethod":  # A method of a class from pybind11.
            self._owned.append(value)
        elif base in _FIELDS:
            self._add_instance(value, base, name, steps)
        else:
            what = f"{name or 'an object'}, a {kind.__name__}"
            raise NoGraph(f"it reads {what}, whose state cannot be seen", may_pass=True)

    def _add_instance(self, value: Any, base: type, name: str, steps: int) -> None:
        kind = type(value)
        self.guards.append(Guard(Kind.TYPE, value, ABSENT, [kind], name))
        self._pending.append((kind, name, 0))
        items: list[Any] = []
        if issubclass(base, dict):
            self._add_dict(value, name)
            items += self.guards[-1].expected
        if base in _SEQUENCES or (base is OrderedDict and len(value) > 1):
            iterate = base.__iter__
            self.guards.append(Guard(Kind.ITERATION, value, iterate, list(iterate(value)), name))
            items += self.guards[-1].expected
        for field in (*_FIELDS[base], *(_slots(kind) if kind is not base else ())):
            items.append(self._add_attribute(value, field, name))
        self._pending += [(item, name, steps) for item in items]
        if steps:
            self._unnamed_items[id(value)] = items
        if base is weakref.ref:
            self._add_call(value, ABSENT, name)
        elif base is _LRU_CACHE:
            self._add_cache(value, name)
        if kind.__dictoffset__ and kind is not OrderedDict:
            self._add_attributes(value, steps)

    def _add_cache(self, function: Any, name: str) -> None:
        """What `functools.lru_cache` has kept."""
        self._owned.append(function)
        self._pending.append((function.__wrapped__, name, 0))
        for part in gc.get_referents(function):
            if type(part) is dict and part is not vars(function):
                self.caches.add(id(part))
                self._owned += [part, *part, *part.values()]
                self._add_dict(part, name)
                if function.cache_parameters()["maxsize"] is not None:
                    continue
                self._pending += [(result, name, 0) for result in part.values()]
            elif function.cache_parameters()["maxsize"] and not isinstance(part, type | tuple):
                self._owned.append(part)
                self._pending.append((part, name, 0))

    def _add_dict(self, table: dict[Any, Any], name: str, owner: Any = ABSENT) -> None:
        entries = [part for entry in dict.items(table) for part in entry]
        self._owned += [key for key in entries[::2] if not isinstance(key, nn.Module)]
        self.guards.append(Guard(Kind.DICT, table, owner, entries, name))

    def _add_attribute(self, owner: Any, field: str, name: str) -> Any:
        try:
            value = object.__getattribute__(owner, field)
        except (AttributeError, ValueError):  # An empty slot or cell.
            value = ABSENT
        self._owned.append(field)
        self.guards.append(Guard(Kind.ATTRIBUTE, owner, field, [value], name))
        return value

    def _add_attributes(self, owner: Any, steps: int) -> None:
        name = f"an attribute of a {type(owner).__name__}"
        table = self._add_attribute(owner, "__dict__", name)
        self.seen[id(table)] = table
        self.guards.append(Guard(Kind.TYPE, table, ABSENT, [type(table)], name))
        self._owned.append(type(table))
        self._add_dict(table, name, owner)
        self._pending += [(v, k, 0 if k in self._names else steps + 1) for k, v in table.items()]

    def _add_call(self, function: Any, argument: Any, name: str) -> None:
        value = function() if argument is ABSENT else function(argument)
        self._owned.append(function)
        self.guards.append(Guard(Kind.CALL, function, argument, [value], name))
        self._pending.append((value, name, 0))

    def _add_class(self, kind: type) -> None:
        self._owned.append(kind)
        if kind.__flags__ & _IMMUTABLE_TYPE or not kind.__flags__ & _HEAP_TYPE:
            return
        if str(kind.__module__).partition(".")[0] in TRUSTED_MODULES:
            return
        self._pending += [(base, "", 0) for base in (*kind.__bases__, type(kind))]
        if c_base(kind) is kind:
            return
        (table,) = gc.get_referents(vars(kind))
        self._add_dict(table, f"the class {kind.__name__}", kind)
        self._owned += table.values()
        for name, value in table.items():
            is_method = name.startswith("__") and callable(value)
            if name in self._names or is_method or name == "forward":
                self._pending.append((value, name, 0))
            else:
                self._waiting[name].append(value)

    def _add_function_object(self, function: Any) -> None:
        if function.__closure__ is None and not function.__defaults__:
            self._owned.append(function)
        if function.__code__ in self.functions:
            self._add_closure(function)
        else:
            self._not_yet_run[function.__code__].append(function)
        if str(function.__globals__.get("__name__")).startswith("torchmedic."):
            wrapped = self._add_attribute(function, "__wrapped__", function.__qualname__)
            self._pending.append((wrapped, "", 0))

    def _add_closure(self, function: Any) -> None:
        code, name = function.__code__, function.__qualname__
        self._accounted_for.add(code)
        self.guards.append(Guard(Kind.TYPE, function, ABSENT, [type(function)], name))
        for field in "__code__", "__defaults__", "__kwdefaults__":
            self._pending.append((self._add_attribute(function, field, name), name, 0))
        if function.__closure__:
            cells = self._add_attribute(function, "__closure__", name)
            self.guards.append(Guard(Kind.ITERATION, cells, tuple.__iter__, cells, name))
            self._pending += [(c, n, 0) for c, n in zip(cells, code.co_freevars, strict=True)]
        if vars(function):
            self._add_attributes(function, 0)


_FOLLOWED = {
    *_FIELDS,
    *(type, types.FunctionType, types.BuiltinFunctionType, types.MappingProxyType),
    *(contextvars.ContextVar, torch._C.TensorBase, type(torch._C.TensorBase)),
}


def _is_followed(value: Any) -> bool:
    kind: Any = type(value)
    return c_base(kind) in _FOLLOWED


def _is_users(namespace: dict[str, Any]) -> bool:
    package, file = str(namespace.get("__name__")).partition(".")[0], namespace.get("__file__")
    return package not in LIBRARIES and "-packages" not in str(file)


def _slots(kind: type) -> Iterator[str]:
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            members = vars(base).items()
            yield from (name for name, each in members if type(each) is types.MemberDescriptorType)


def _importable(name: str, namespace: dict[str, Any]) -> Iterator[types.ModuleType]:
    """The modules that an `import` of this name within a function could mean."""
    package = namespace.get("__package__") or ""
    candidates = [name, name.partition(".")[0]]
    while package:
        candidates.append(f"{package}.{name}".rstrip("."))
        package = package.rpartition(".")[0]
    return (sys.modules[each] for each in candidates if sys.modules.get(each))
