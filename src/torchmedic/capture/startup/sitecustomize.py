"""Python imports this as it starts, because `core/bootstrap.py` put its folder on PYTHONPATH."""

import sys

import _torchmedic_start  # type: ignore[import-not-found]

_ours = sys.modules.pop(__name__)
try:
    # The one that this file hides goes first, since it may put torch and torchmedic on the path.
    __import__(__name__)
except ImportError as error:
    if error.name != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _ours)
    _torchmedic_start.start()
