"""Spares a program the garbage collections at its exit, where nothing would come of them.

They take a second with transformers loaded. But they also flush the files that were left open, and
run finalizers and weakref callbacks. So they are skipped only if no object has such work to do.
"""

import gc
import io
import sys
import weakref
from types import GeneratorType, ModuleType
from typing import Any

# An object of an extension may write as it is freed, as OpenCV's VideoWriter does, and the
# collector does not list it. These packages have none that do, or give them a `__del__`.
_QUIET_EXTENSIONS = sys.stdlib_module_names - {"_dbm", "_gdbm", "_tkinter"} | {
    *("torch", "torchvision", "torchmedic", "triton", "cuda", "numpy", "scipy", "sklearn", "PIL"),
    *("tokenizers", "sentencepiece", "safetensors", "hf_xet", "regex", "yaml", "markupsafe"),
    *("pandas", "psutil", "pydantic_core", "charset_normalizer", "_cffi_backend", "kernels"),
}
# Their finalizers and callbacks only tidy memory, or close a socket, as the system will.
_QUIET_FINALIZERS = ("weakref", "_weakrefset", "regex", "socket", "ssl", "torchmedic")
_QUIET_CALLBACKS = ("ReferenceType.", "pybind11", "_removeHandlerRef", "WeakId", "DictRemover")
_FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)
_WEAK: tuple[type, ...] = (weakref.ref, *weakref.ProxyTypes)


def skip_idle_collections() -> None:
    """It must be the last function that `atexit` calls."""
    # With these, Python reports the collections, or what was left open.
    is_watched = gc.callbacks or gc.get_debug() or sys.warnoptions
    distributed = sys.modules.get("torch.distributed")
    if is_watched or (distributed and distributed.is_available() and distributed.is_initialized()):
        return
    if not all(map(_is_quiet_module, list(sys.modules.values()))):
        return
    objects = gc.get_objects()
    kinds = {id(kind) for kind in set(map(type, objects)) if _may_act(kind)}
    if all(_is_idle(each) for each in objects if id(type(each)) in kinds):
        gc.freeze()


def _package(name: object) -> str:
    return str(name).partition(".")[0]


def _is_quiet_module(module: object) -> bool:
    # Asking a lazy module for an attribute would load it.
    is_module = issubclass(type(module), ModuleType)
    spec = object.__getattribute__(module, "__dict__").get("__spec__") if is_module else None
    is_extension = spec and str(spec.origin).endswith(".so")
    return not (spec and is_extension) or _package(spec.name) in _QUIET_EXTENSIONS


def _may_act(kind: type) -> bool:
    if issubclass(kind, _WEAK) or kind.__module__ == "sqlite3":
        return True
    has_finalizer = any("__del__" in vars(base) for base in kind.__mro__)
    return has_finalizer and _package(kind.__module__) not in _QUIET_FINALIZERS


def _is_idle(thing: Any) -> bool:
    kind = type(thing)
    if issubclass(kind, weakref.ref):
        # The callback of a WeakMethod is weakref's own, and calls the user's.
        return kind is not weakref.WeakMethod and _is_quiet_callback(thing.__callback__)
    if kind in weakref.ProxyTypes:
        return all(map(_is_quiet_callback, gc.get_referents(thing)))
    if kind.__name__ == "ResourceTracker":  # Of multiprocessing or joblib, if it was never started.
        return thing._pid is None
    if kind is GeneratorType:
        return not (thing.gi_suspended and thing.gi_code.co_exceptiontable)
    if kind in _FILES:
        return thing.closed or not thing.writable() or any(thing is s for s in _standard_streams())
    return kind in (io.StringIO, io.BytesIO)


def _is_quiet_callback(callback: object) -> bool:
    name = getattr(callback, "__qualname__", type(callback).__qualname__)
    package = _package(getattr(callback, "__module__", None))
    return callback is None or package in _QUIET_FINALIZERS or name.startswith(_QUIET_CALLBACKS)


def _standard_streams() -> list[object]:
    """Python flushes these itself."""
    buffers = [getattr(stream, "buffer", None) for stream in (sys.stdout, sys.stderr)]
    return [sys.stdout, sys.stderr, *buffers, *(getattr(each, "raw", None) for each in buffers)]
