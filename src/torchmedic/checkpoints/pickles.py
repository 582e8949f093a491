"""Unpickling that imports nothing and calls nothing: each object becomes a record of its parts."""

import pickle
from collections.abc import Callable, Iterable
from typing import IO, Any, ClassVar, Self

from torchmedic.checkpoints.objects import CALLS, make_object, named
from torchmedic.checkpoints.stored import Stored
from torchmedic.core.errors import TorchmedicError

# Pickles call these functions to rebuild tensors and ordinary values. What any other function
# returns is unknown, so a file that calls one cannot be read in full.
_REBUILDERS = {
    *CALLS,
    "numpy.dtype",
    "numpy._core.multiarray._reconstruct",
    "numpy.ma.core._mareconstruct",
    "builtins.range",
    "builtins.slice",
    "builtins.type",
    "_operator.getitem",
    "copyreg._reconstructor",
    "functools.partial",
    "logging.getLogger",
    "re._compile",
    "time.struct_time",
}
# Modules that hold only types of plain values, with the functions that rebuild those.
_VALUE_MODULES = ("array.", "collections.", "datetime.", "numpy.random.", "pytz.", "zoneinfo.")
# Protocol 2 writes the names of Python 2, and NumPy 1 had its own.
_RENAMED = {
    "__builtin__.xrange": "builtins.range",
    "__builtin__.": "builtins.",
    "copy_reg.": "copyreg.",
    "numpy.core.": "numpy._core.",
}


def needs_code(what: str) -> TorchmedicError:
    return TorchmedicError(
        f"it needs pickled code ({what}), which is never run",
        "if you trust it, load it yourself and save the tensors alone, such as with "
        "torch.save(model.state_dict(), FILE)",
    )


class Record:
    """What a pickle says about one object. Each class or function that it names is a subclass."""

    name: ClassVar[str]
    args: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]
    elements: list[Any]

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        record = super().__new__(cls)
        record.args = (*args, *kwargs.values())
        record.state, record.items, record.elements = None, {}, []
        return record

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        """Reached only where the pickle calls the name, as it does for an enum or a function."""
        is_class = self.name.rpartition(".")[2].lstrip("_")[:1].isupper()
        if not (is_class or self.name in _REBUILDERS or self.name.startswith(_VALUE_MODULES)):
            raise needs_code(self.name)

    def __call__(self, *args: Any) -> None:
        raise needs_code(self.name)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, element: Any) -> None:
        self.elements.append(element)

    def extend(self, elements: Iterable[Any]) -> None:
        self.elements.extend(elements)


class StorageId(Record):
    """What torch.save writes in place of a storage. Its `args` are torch's persistent id."""

    name = "torch.Storage"


def _record_class(name: str) -> type[Record]:
    return type("Named", (Record,), {"name": name})


class _Unpickler(pickle._Unpickler):
    """The unpickler in Python. In the C one, a damaged memo index allocates gigabytes."""

    # This one fills a buffer of the stated length before it reads. Bytes have the same layout,
    # and cost no more memory than the file holds.
    dispatch = pickle._Unpickler.dispatch | {
        pickle.BYTEARRAY8[0]: pickle._Unpickler.dispatch[pickle.BINBYTES8[0]]
    }

    def __init__(self, file: IO[bytes], storages: list[StorageId]) -> None:
        super().__init__(file, encoding="latin-1")
        self.storages = storages

    def find_class(self, module: str, name: str) -> Any:
        full = f"{module}.{name}"
        for old, new in _RENAMED.items():
            if full.startswith(old):
                full = new + full.removeprefix(old)
        if full == "builtins.getattr":  # How a method or a nested class is named.
            return lambda owner, attribute: _record_class(f"{owner.name}.{attribute}")
        return _record_class(full)

    def get_extension(self, code: int) -> None:
        # The inherited method could hand out a real class, from a cache that all unpicklers share.
        raise needs_code(f"extension {code}")

    def persistent_load(self, saved: Any) -> Any:
        if saved[0] == "module":  # The older format puts a module's source beside its class.
            return saved[1]
        self.storages.append(StorageId(*saved))
        return self.storages[-1]


def unpickle(file: IO[bytes], storages: list[StorageId] | None = None) -> Any:
    """The next pickle in `file`: Python's own containers and values, and records for all else.

    Each storage that it mentions is added to `storages`.
    """
    return _Unpickler(file, [] if storages is None else storages).load()


def interpret(pickled: Any, whole_storage: Callable[[StorageId], Stored]) -> Any:
    """`pickled` without records. A container that holds itself has None in that place."""
    done: dict[int, Any] = {}

    def visit(value: Any) -> Any:
        if not isinstance(value, Record | type | dict | list | tuple | set | frozenset):
            return value
        if id(value) not in done:
            done[id(value)] = None
            done[id(value)] = convert(value)
        return done[id(value)]

    def convert(value: Any) -> Any:
        if isinstance(value, StorageId):
            return whole_storage(value)
        if isinstance(value, Record):
            parts = [value.args, value.state, value.items, value.elements]
            return make_object(value.name, *map(visit, parts))
        if isinstance(value, type):
            return named(value.name)  # type: ignore[attr-defined]
        if isinstance(value, dict):
            return {visit(key): visit(item) for key, item in value.items()}
        return type(value)([visit(item) for item in value])

    return visit(pickled)
