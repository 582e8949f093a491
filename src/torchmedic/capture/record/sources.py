"""Tells the user's own code from that of Python and of installed libraries."""

import functools
import os
import sysconfig
from pathlib import Path

OURS = f"{Path(__file__).parents[2]}{os.sep}"
_INSTALLED = (OURS, *(f"{sysconfig.get_path(name)}{os.sep}" for name in ("stdlib", "scripts")))
_PACKAGE_FOLDERS = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
# The file name of every frame of the import system starts with this.
IMPORT_SYSTEM = "<frozen importlib"


@functools.lru_cache(maxsize=8192)
def is_users(file: str) -> bool:
    if file.startswith(("<", *_INSTALLED)):
        return False
    return not any(folder in file for folder in _PACKAGE_FOLDERS)
