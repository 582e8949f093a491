"""One pass for each knob that `apply` delivers, in a file that has the knob's name.

A pass is a function `rewrite(plan, value)`. It changes the model in `plan`, or raises `Unavailable`
if the knob would have no effect. Passes run in the order of their knobs.
"""

import importlib
from collections.abc import Callable

from torchmedic.records.run import Value
from torchmedic.runtime.plan import Plan


def find_pass(knob: str) -> Callable[[Plan, Value], None]:
    """Passes are imported on demand, so a serving process loads only those in its recipe."""
    rewrite: Callable[[Plan, Value], None] = importlib.import_module(f"{__name__}.{knob}").rewrite
    return rewrite
