"""When a kernel may stand in for torch's own operator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from torchmedic.runtime.calls import Calls
from torchmedic.runtime.entry import Run

# Much quicker than asking about one device, and nearly always False.
_is_any_autocast_on = torch._C._is_any_autocast_enabled
_is_tracing = torch._C._is_tracing
_is_transforming = torch._C._are_functorch_transforms_active


def torch_intervenes(calls: Calls) -> bool:
    """Whether torch is in a mode that acts on its own operators, and would miss a kernel."""
    if _is_any_autocast_on() and torch.is_autocast_enabled("cpu"):
        calls.fall_back("autocast is on")
    elif _is_tracing() or _is_transforming() or forward_ad._current_level >= 0:
        calls.fall_back("torch is tracing or transforming the model")
    else:
        return False
    return True


def is_plain(value: Any) -> bool:
    """An ordinary tensor, through which no gradient has to flow."""
    return type(value) is Tensor and not (value.requires_grad and torch.is_grad_enabled())


def need_gradients(weights: list[Tensor]) -> bool:
    if not torch.is_grad_enabled():
        return False
    with torch._C.DisableTorchFunctionSubclass():
        return any(weight.requires_grad for weight in weights)


class Override:
    """The forward of a layer for which a pass has a faster function."""

    def __init__(
        self, module: nn.Module, function: Callable[[Tensor], Tensor | None], run: Run, calls: Calls
    ) -> None:
        self.module, self.function, self.run, self.calls = module, function, run, calls

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        plain = len(args) == 1 and not kwargs and is_plain(args[0])
        if plain and torch.is_grad_enabled():
            plain = not need_gradients(list(self.module.parameters()))
        if plain and not torch_intervenes(self.calls):
            output = self.function(args[0])
            if output is not None:
                return output
        return self.run(*args, **kwargs)
