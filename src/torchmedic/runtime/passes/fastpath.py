"""Keep torch.nn's transformer layers off their fused inference path.

A TransformerEncoder that is given only a padding mask leaves the padding out, and gives zeros
there. That is part of the model's answer, so such a call keeps its path.
"""

import functools
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from torchmedic.calls.trees import tensors
from torchmedic.records.run import Value
from torchmedic.runtime.entry import Run
from torchmedic.runtime.plan import Plan


class _Watched(TorchFunctionMode):
    """torch avoids the fast path under any mode. Unlike its switch, a mode holds for one thread."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def rewrite(plan: Plan, value: Value) -> None:
    for module in plan.names:
        if isinstance(module, nn.TransformerEncoderLayer | nn.MultiheadAttention):
            keep_off_the_fast_path(plan, module)


def keep_off_the_fast_path(plan: Plan, module: nn.Module) -> None:
    plan.wrap(module, lambda run: functools.partial(_off_the_fast_path, run))


def _off_the_fast_path(run: Run, /, *args: Any, **kwargs: Any) -> Any:
    if any(tensor.is_nested for tensor in tensors((args, kwargs))):
        return run(*args, **kwargs)
    with _Watched():
        return run(*args, **kwargs)
