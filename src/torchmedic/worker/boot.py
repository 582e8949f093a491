"""Starts a worker under any interpreter: `python -P boot.py SOCKET PARENT_PID`.

It loads our package by its folder alone. Adding the folder above to `sys.path` would also bring
in the parent's torch.
"""

import importlib.util
import sys
from pathlib import Path

if __name__ == "__main__":
    spec = importlib.util.spec_from_file_location(
        "torchmedic", Path(__file__).parents[1] / "__init__.py"
    )
    assert spec and spec.loader
    sys.modules["torchmedic"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["torchmedic"])
    descriptor, parent = map(int, sys.argv[1:])
    del sys.argv[1:]  # User code may parse its arguments on import.
    from torchmedic.worker.loop import serve

    serve(descriptor, parent)
