"""Keep torch.nn's transformer layers off their fused inference path.

A TransformerEncoder that is given only a padding mask leaves the padding out, and gives zeros
there. That is part of the model's answer, so such a call keeps its path.
"""

from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from torchmedic.calls.trees import tensors
from torchmedic.runtime.model import Run, Runtime


class _Watched(TorchFunctionMode):
    """torch avoids the fast path under any mode. Unlike its switch, a mode holds for one thread."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def install(runtime: Runtime) -> None:
    for module in runtime.root.modules():
        if isinstance(module, nn.TransformerEncoderLayer | nn.MultiheadAttention):
            runtime.wrap(module, _off_the_fast_path)


def _off_the_fast_path(run: Run, args: Any, kwargs: Any) -> Any:
    if any(getattr(tensor, "is_nested", False) for tensor in tensors((args, kwargs))):
        return run(*args, **kwargs)
    with _Watched():
        return run(*args, **kwargs)
