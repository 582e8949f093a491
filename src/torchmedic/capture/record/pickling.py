"""Saves a model or a call so that another process can load it without running the program."""

import functools
import io
import marshal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import IO, Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from torchmedic.capture.record import effects
from torchmedic.capture.record.sources import is_users
from torchmedic.core.units import format_size

# No other process waits on these, so a new one does as well.
_RENEWED = {
    type(threading.Lock()): threading.Lock,
    type(threading.RLock()): threading.RLock,
    threading.local: threading.local,
}
_NEVER_LEFT = (type, FunctionType, Tensor, nn.Module)


class TooLarge(Exception):
    """The message names the limit."""


class LeftBehind:
    """Takes the place of what no other process can have, such as an open connection.

    Whatever is asked of it does nothing. A model whose answers need more will not reproduce them.
    """

    def __getattr__(self, name: str) -> "LeftBehind":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: object, **kwargs: object) -> "LeftBehind":
        return self

    __enter__ = __call__

    def __exit__(self, *error: object) -> None:
        pass


def describe_error(error: Exception) -> str:
    """Other texts than these two may quote the user's data."""
    if isinstance(error, TooLarge) or str(error).startswith("cannot pickle '"):
        return str(error)
    return type(error).__name__


def save(value: object, file: Path | IO[bytes], most_bytes: int) -> None:
    """Raises whatever pickling raises, or `TooLarge`. Only a model may leave something behind."""

    class Pickler(_Pickler):
        limit = most_bytes
        may_leave_behind = isinstance(value, nn.Module)

    module: Any = SimpleNamespace(__name__="cloudpickle", Pickler=Pickler)
    with _scripts_by_value():
        torch.save(value, file, pickle_module=module, pickle_protocol=5)


def load(file: str) -> Any:
    """Runs pickled code, which is the program's own and has never left its private folder."""
    return torch.load(file, weights_only=False)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    limit = 0
    may_leave_behind = False
    _size = 0

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            self._count(value.nbytes)
        elif isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
            if type(value) is not nn.Parameter:  # Its data is the next to be pickled.
                self._count(value.nbytes)
            # A batch may be a view of a whole data set, all of which torch would save.
            if type(value) is Tensor and value.untyped_storage().nbytes() > 2 * value.nbytes:
                return value.detach().clone().__reduce_ex__(self.proto)
        elif isinstance(value, CodeType):  # cloudpickle would drop the name of its file.
            return marshal.loads, (marshal.dumps(value),)
        elif type(value) in _RENEWED:
            return _RENEWED[type(value)], ()
        elif isinstance(value, torch.jit.ScriptModule):
            return torch.jit.load, (io.BytesIO(value.save_to_buffer()),)
        elif isinstance(value, nn.Module) and parametrize.is_parametrized(value):
            # torch refuses, since the class is made at run time. We save such classes by value.
            return object.__new__, (type(value),), vars(value)
        elif self.may_leave_behind and not isinstance(value, _NEVER_LEFT):
            reduce = self.dispatch_table.get(type(value))
            try:
                return reduce(value) if reduce else value.__reduce_ex__(self.proto)
            except Exception:
                return LeftBehind, ()
        return super().reducer_override(value)

    def _count(self, size: int) -> None:
        self._size += size
        if self._size > self.limit:
            raise TooLarge(f"it holds more than {format_size(self.limit)}")


@functools.lru_cache(maxsize=1)
def _users_modules(imported: int) -> list[ModuleType]:
    """`imported` is the size of `sys.modules`, and renews the cache."""
    named = [(name, m) for name, m in list(sys.modules.items()) if type(m) is ModuleType]
    files = [(m, vars(m).get("__file__")) for name, m in named if name == vars(m).get("__name__")]
    return [m for m, file in files if str(file).endswith(".py") and is_users(file)]


def _is_script(module: ModuleType) -> bool:
    """Whether importing it in a worker might run a part of the program again."""
    if effects.lines_in_imports or effects.IS_UNCONFINED:  # One module may import any other.
        return True
    # In a child that multiprocessing has spawned, the main module has this name.
    if module.__name__ == "__mp_main__" or not module.__package__:
        return True
    if getattr(module.__spec__, "_initializing", False):
        return True
    return any(issubclass(type(value), nn.Module) for value in list(vars(module).values()))


@contextmanager
def _scripts_by_value() -> Iterator[None]:
    theirs = cloudpickle.list_registry_pickle_by_value()
    scripts = [m for m in _users_modules(len(sys.modules)) if m.__name__ not in theirs]
    scripts = list(filter(_is_script, scripts))
    for module in scripts:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in scripts:
            cloudpickle.unregister_pickle_by_value(module)


def import_path() -> list[str]:
    """`sys.path`, and the folders of packages that came from elsewhere, as torch.hub's do."""
    packages = [m for m in _users_modules(len(sys.modules)) if m.__name__ == m.__package__]
    roots = [Path(str(m.__file__)).parents[m.__name__.count(".") + 1] for m in packages]
    folders = [*map(Path, sys.path), *roots]
    return list(dict.fromkeys(str(folder.absolute()) for folder in folders))
