"""Finds code that could tell a channels-last tensor from a contiguous one.

`view` raises on it. `reshape`, `flatten` and `contiguous` copy it where they would have given a
view, so that a later write misses it. And some methods read the memory as it lies.
"""

import dis
import inspect
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor, nn

from torchmedic.runtime.structure import is_builtin

_READS_MEMORY = {
    *("as_strided", "as_strided_", "stride", "is_contiguous", "data_ptr", "view_as"),
    *("storage", "untyped_storage", "storage_offset", "set_", "resize_"),
}
VIEW_OR_COPY = {"view", "reshape", "reshape_as", "flatten", "ravel", "contiguous"}


def python_may_leak(module: nn.Module) -> bool:
    """Judged by the names in the module's `forward`, and in the functions that that names."""
    if is_builtin(module):
        return False
    names: set[str] = set()
    writes = False
    codes = _code_of(module)
    for code in codes:
        names.update(code.co_names)
        for instruction in dis.get_instructions(code):
            # A tensor that is kept in an attribute may meet any code later.
            if instruction.opname == "STORE_ATTR":
                return True
            augmented = instruction.opname == "BINARY_OP" and instruction.argrepr.endswith("=")
            writes = writes or augmented or instruction.opname in ("STORE_SUBSCR", "STORE_SLICE")
    writes = writes or any(_is_in_place_method(name) for name in names)
    in_place = {name for name, child in module._modules.items() if getattr(child, "inplace", False)}
    writes = writes or (bool(in_place) and not _calls_before_reshaping(codes, in_place))
    # `stride` is mostly a layer's own setting.
    if "view" in names or not names.isdisjoint(_READS_MEMORY - {"stride"}):
        return True
    return writes and not names.isdisjoint(VIEW_OR_COPY)


def _calls_before_reshaping(codes: set[CodeType], children: set[str]) -> bool:
    """Whether those children have all run before anything is reshaped, as in a ResNet.

    That is shown only for one function without loops, which calls each of them by its name.
    """
    relevant = [code for code in codes if (children | VIEW_OR_COPY).intersection(code.co_names)]
    loops = any("BACKWARD" in i.opname for code in codes for i in dis.get_instructions(code))
    if loops or len(relevant) != 1 or not children.issubset(relevant[0].co_names):
        return False
    # Where in the source those calls begin whose child has been looked up, but has not run yet.
    pending: set[object] = set()
    reshaped = False
    for instruction in dis.get_instructions(relevant[0]):
        place = instruction.positions
        start = place and (place.lineno, place.col_offset)
        name = instruction.argval if instruction.opcode in dis.hasname else None
        if name in children:
            pending.add(start)
        elif instruction.opname == "CALL" and not reshaped:
            pending.discard(start)
        reshaped = reshaped or name in VIEW_OR_COPY
    return not pending


def _is_in_place_method(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_") and hasattr(Tensor, name)


def _code_of(module: nn.Module) -> set[CodeType]:
    """Its own code only: that of torch, and of other modules, is judged apart."""
    found: set[CodeType] = set()
    pending: list[Any] = [vars(module).get("forward", type(module).forward)]
    while pending:
        function = inspect.unwrap(pending.pop())
        function = getattr(function, "__func__", function)
        if type(function) is not FunctionType or function.__code__ in found:
            continue
        if str(function.__module__).startswith("torch."):
            continue
        codes = [function.__code__]
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
            for name in code.co_names:
                places = [vars(module), *map(vars, type(module).__mro__), function.__globals__]
                named = [place.get(name) for place in places]
                pending += [f for f in named if type(f) in (FunctionType, staticmethod)]
        found.update(codes)
    return found
