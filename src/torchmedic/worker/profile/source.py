"""The line of the model's own code that is running."""

import functools
import inspect
import os
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from types import FrameType

import torch

_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
# Code that only passes the model's calls on.
_PLUMBING = (Path(torch.__file__).parent, Path(__file__).parents[2])
_PLUMBING_PACKAGES = ("einops",)


@functools.cache
def _shown_name(filename: str) -> str:
    """A file as a report names it. Empty for one that is not the model's own code."""
    path = Path(filename)
    if filename.startswith("<") or any(path.is_relative_to(folder) for folder in _PLUMBING):
        return ""
    for folder in path.parents:
        if folder.name in _PACKAGE_FOLDERS:
            inside = path.relative_to(folder)
            return "" if inside.parts[0] in _PLUMBING_PACKAGES else str(inside)
    if path.is_relative_to(sysconfig.get_path("stdlib")):
        return ""
    return min(os.path.relpath(path), filename, key=len)


def current_line(caller: FrameType | None) -> str:
    """`file:number` of the innermost frame of the model's code, among those below `caller`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not caller:
        if name := _shown_name(frame.f_code.co_filename):
            return f"{name}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


def first_line(function: Callable[..., object]) -> str:
    """Where a function of the model's code is defined."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    name = _shown_name(code.co_filename) if code else ""
    return f"{name}:{code.co_firstlineno}" if code and name else ""
