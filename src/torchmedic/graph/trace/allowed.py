"""What a call may do and still become a graph. Anything else may have effects."""

import builtins
import contextvars
import enum
import re
import sys
import types
from collections import deque
from typing import Any

import torch

from torchmedic.graph.ir import NoGraph

# The state of these modules is caches, which change no result.
TRUSTED_MODULES = {
    *("abc", "collections", "_collections_abc", "contextlib", "copy", "copyreg", "dataclasses"),
    *("enum", "functools", "importlib", "_frozen_importlib", "inspect", "numbers", "operator"),
    *("re", "types", "typing", "weakref", "_weakrefset", "annotationlib", "numpy"),
}
# No line of these is the user's.
LIBRARIES = {"torch", "torchmedic", *sys.stdlib_module_names, *TRUSTED_MODULES}
_PURE_MODULES = {
    *("math", "cmath", "itertools", "_operator", "_functools", "_collections", "_abc", "_typing"),
    *("_weakref", "_bisect", "_heapq", "_sre"),
    # A trace sees each call of these.
    *("torch._C._nn", "torch._C._fft", "torch._C._linalg", "torch._C._special", "torch._C._sparse"),
}
_PURE_BUILTINS = {
    *("abs", "all", "any", "bin", "callable", "chr", "delattr", "dir", "divmod", "format"),
    *("getattr", "hasattr", "hash", "hex", "id", "isinstance", "issubclass", "iter", "len"),
    *("locals", "max", "min", "next", "ord", "pow", "repr", "round", "setattr", "sorted", "sum"),
    *("vars", "__import__"),
}
# The methods of these change nothing but their own object, whose state is guarded.
_PLAIN_TYPES = (
    *(str, bytes, int, float, complex, tuple, list, dict, set, frozenset, deque, slice, range),
    *(re.Pattern, re.Match, types.MappingProxyType, types.GeneratorType, BaseException),
    *(contextvars.ContextVar, torch.Tensor, torch.device, torch.dtype),
)
_OF_ANY_OBJECT = {"__new__", "__reduce_ex__", "__reduce__", "__subclasshook__", "__instancecheck__"}
_OF_ANY_OBJECT |= {"__subclasscheck__", "__getstate__", "__format__", "__class_getitem__", "mro"}
_NUMPY_EFFECTS = re.compile(r"file|dump|load|save|seterr|random")
# These read a setting of torch's, which is then guarded.
_TORCH_GETTER = re.compile(r"(^|_)(get|is|has|are|len|check)(_|[A-Z])|^_cuda_is")
# Context managers use these. That they undo what they did is checked apart.
_TORCH_SETTERS = re.compile(
    r"autocast|_set_grad_enabled|torch_function_stack|^__e(nter|xit)__$|_log_api_usage"
)

# These call a function from C, where a profiler is not told of it.
_TAKE_FUNCTIONS = {"map", "filter", "iter", "sorted", "sort", "partial", "reduce", "starmap"}

# No call can change these.
IMMUTABLE = (
    *(type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
    *(enum.Enum, re.Pattern, types.CodeType, types.GenericAlias, types.UnionType),
    *(types.WrapperDescriptorType, types.MethodDescriptorType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType),
)


def is_immutable(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, IMMUTABLE) or kind is object:
        return True
    if kind.__module__ in ("typing", "typing_extensions", "packaging.version"):
        return True
    numpy = sys.modules.get("numpy")
    if numpy is None or not kind.__module__.startswith("numpy"):
        return False
    return issubclass(kind, numpy.generic | numpy.dtype | numpy.ufunc | type(numpy.prod))


def is_torch_setting(builtin: Any) -> bool:
    is_torchs = (builtin.__module__ or "").partition(".")[0] == "torch"
    return is_torchs and _TORCH_GETTER.search(builtin.__name__) is not None


def require_harmless(builtin: Any) -> None:
    """Raises unless a graph may leave out this call of a function that is written in C."""
    owner, name, module = builtin.__self__, builtin.__name__, builtin.__module__ or ""
    if isinstance(owner, _PLAIN_TYPES) or name in _OF_ANY_OBJECT or module in _PURE_MODULES:
        return
    if isinstance(owner, type) and issubclass(owner, (*_PLAIN_TYPES, torch.autograd.Function)):
        return
    if module == "builtins" and name in _PURE_BUILTINS:
        return
    if (module, name) in (("sys", "intern"), ("sys", "getrecursionlimit"), ("sys", "_getframe")):
        return
    package = (module or type(owner).__module__).partition(".")[0]
    if package == "numpy" and not _NUMPY_EFFECTS.search(f"{type(owner).__module__}.{name}"):
        return
    if package == "torch":
        is_operator = getattr(torch._C._VariableFunctions, name, None) is builtin
        if is_operator or module.startswith("torch._ops.") or is_torch_setting(builtin):
            return
        if _TORCH_SETTERS.search(name):
            return
    where = module or type(owner).__name__
    called = name if where == "builtins" else f"{where.lstrip('_')}.{name}"
    raise NoGraph(f"it calls {called}", may_pass=True)


def require_no_hidden_calls(code: types.CodeType, namespace: dict[str, Any]) -> None:
    """With the likes of `map(print, rows)`, every builtin that is named counts as called."""
    if _TAKE_FUNCTIONS.isdisjoint(code.co_names):
        return
    values = [namespace.get(name, vars(builtins).get(name)) for name in code.co_names]
    modules = [vars(each) for each in values if type(each) is types.ModuleType]
    for value in (*values, *(each.get(name) for each in modules for name in code.co_names)):
        if type(value) is types.BuiltinFunctionType:
            require_harmless(value)
